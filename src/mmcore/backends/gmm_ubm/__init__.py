"""The GMM-UBM voice back end, with channel and noise compensation."""

from mmcore.backends.gmm_ubm.backend import GmmUbmBackend

__all__ = ["GmmUbmBackend"]
