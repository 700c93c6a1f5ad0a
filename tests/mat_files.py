"""Writers of MATLAB feature files in the format of the GMMUL toolbox."""

import h5py
import numpy as np
from scipy.io import savemat


def write_mat(path, version, **variables):
    path.parent.mkdir(parents=True, exist_ok=True)
    if version == "5":
        savemat(path, variables)
        return
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            file[name] = np.transpose(values)
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_toolbox_utterance(condition_directory, filename, utterance, version="5"):
    mix, ssep, ssep_uncrt, covariances = (np.moveaxis(array, 0, -1) for array in utterance)
    write_mat(condition_directory / "mix" / filename, version, mfcc=mix)
    write_mat(condition_directory / "ssep" / filename, version, mfcc=ssep)
    write_mat(
        condition_directory / "ssep_uncrt" / filename,
        version,
        mfcc=ssep_uncrt,
        mfcc_covar=covariances,
    )
