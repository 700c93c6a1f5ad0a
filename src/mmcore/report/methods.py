"""The report's description of each recipe's audio, image and fused systems."""

# ruff: noqa: RUF001

_CALIBRATED_FUSION = (
    "Fusion. Voice and face fail for different reasons, so each can correct the other's errors. A "
    "weight is needed because they differ in reliability and in scale. Each score is calibrated as "
    "a log-likelihood ratio on a background population, and the two are added. The calibration "
    "follows the evidence, so a short or noisy clip, a small face or a sparse enrollment counts "
    "for less. It is only as good as the background is like the data: mmcore train adapts it."
)
METHOD_DESCRIPTIONS = {
    "classic": {
        "audio": (
            "Voice. A clip is cut into frames of 500 samples, and each frame becomes 12 cepstral "
            "coefficients, which describe the shape of its spectrum. Each person is a mixture of "
            "two full-covariance Gaussians, fitted by EM, and a clip scores the sum of its frames' "
            "log-likelihoods. The order of the frames is ignored, so the words and their timing "
            "don't matter, as they do to a nearest neighbour on stretched cepstra. But silence, "
            "loudness and the microphone are modelled along with the voice."
        ),
        "image": (
            "Face. Principal component analysis keeps the fewest eigenfaces that hold 95% of the "
            "sum of the squared eigenvalues. A person scores their fraction of the 10 nearest "
            "training images in that space. It is quick and assumes little, but distances between "
            "pixels follow lighting, pose and framing as much as identity, and ten neighbours are "
            "too many for someone with few images."
        ),
        "fused": (
            "Fusion. The fused score is w × voice + (1 − w) × log(vote fraction). Voice and face "
            "fail for different reasons, so each can correct the other's errors. A weight is "
            "needed because they differ in reliability and in scale: a sum over many frames dwarfs "
            "the logarithm of a vote. The rule has a flaw. A person with no votes scores minus "
            "infinity and is vetoed whatever the voice says, so the fusion can be worse than the "
            "voice alone. The recipe is that of ECE 417 at the University of Illinois (D. Soberal, "
            "2014)."
        ),
    },
    "robust": {
        "audio": (
            "Voice. The frames that hold speech become log mel spectra. Each clip's noise and "
            "channel are estimated, and a mixture of Gaussians that was trained on a population is "
            "adapted to the clip, so that what the noise hides counts for less. The offsets of "
            "the means form one vector, which is compared with each person's mean vector. It needs "
            "little speech and no particular words, but it weakens with very short clips, with "
            "emotional speech and with other voices in the background."
        ),
        "image": (
            "Face. A face is detected and aligned, and becomes a grid of histograms of edges and "
            "texture. The directions in which one person's images vary are attenuated, and the "
            "result is compared with each person's mean. This tolerates changes of light, scale "
            "and tilt, and never vetoes anyone. It weakens when the head turns far, and between "
            "photographs taken years apart."
        ),
        "fused": _CALIBRATED_FUSION,
    },
    "neural": {
        "audio": (
            "Voice. A pretrained network turns the speech of a clip into an embedding. With "
            "the default network, a Gaussian mixture's supervector is joined to it. The result is "
            "compared with each person's mean embedding. It tolerates noise, rooms and telephones, "
            "but weakens with very short clips and with other voices in the background."
        ),
        "image": (
            "Face. One pretrained network finds the face and five landmarks, and another turns the "
            "aligned crop into an embedding, which is compared with each person's mean embedding. "
            "It tolerates changes of pose, light and age, but weakens on small or blurred faces."
        ),
        "fused": _CALIBRATED_FUSION,
    },
}
