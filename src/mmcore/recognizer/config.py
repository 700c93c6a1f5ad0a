"""The tuned constants of a recognizer, which are saved with it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecognizerConfig:
    """Durations are in seconds, and log-likelihood ratios (LLRs) in nats.

    Attributes
    ----------
    min_name_probability : float
        The least posterior at which a subject is named. A false name costs more than none.
    file_correlation : float
        n files of one modality count as ``n / (1 + (n - 1) * file_correlation)`` independent ones.
    conflict_prior : float
        The prior probability that a probe mixes subjects.
    split_conflict_prior : float
        The same for a recording whose windows form several clusters.
    enrolled_bystander_prior : float
        The prior probability that a face beside a photograph's main one is of an enrolled subject.
    centrality_std : float
        A face's prominence is its size times a Gaussian of its distance from the image's center.
        This is the standard deviation, as a fraction of the image's sides.
    main_face_ratio : float
        The main face of a photograph is at least this many times as prominent as any other.
    max_recurrence_llr : float
        In enrollment, a stronger match with another file's face counts no more than this.
    min_recurrence_margin : float
        The log odds by which the face to enroll must exceed the others of its photograph.
    video_frame_count : int
        The frames of a video in which faces are tracked.
    max_speech_duration : float
        A longer recording is represented by excerpts of this total duration.
    window_duration, min_window_duration : float
        The typical and the least duration of the windows that are clustered into speakers.
    max_pause_duration : float
        A longer pause ends a segment.
    same_speaker_llr : float
        Clusters of windows are one speaker if their mean pairwise LLR is above this. It is above 0,
        since one speaker in two clusters does less harm than two speakers in one.
    speaker_change_cost : float
        The LLR that a change of speaker between adjacent windows requires.
    max_turn_gain : float
        A turn gets its cluster's LLRs, but at most this much more than its own.
    min_speaker_duration : float
        A second speaker is a conflict only with at least this much speech.
    max_conflict_windows : int
        The windows of a probe that are searched for a second speaker.
    """

    min_name_probability: float = 0.8
    file_correlation: float = 0.7
    conflict_prior: float = 0.25
    split_conflict_prior: float = 0.5
    enrolled_bystander_prior: float = 0.1
    centrality_std: float = 0.25
    main_face_ratio: float = 2.0
    max_recurrence_llr: float = 3.0
    min_recurrence_margin: float = 2.0
    video_frame_count: int = 6
    max_speech_duration: float = 120.0
    window_duration: float = 1.5
    min_window_duration: float = 0.3
    max_pause_duration: float = 0.3
    same_speaker_llr: float = 0.75
    speaker_change_cost: float = 0.5
    max_turn_gain: float = 3.0
    min_speaker_duration: float = 1.5
    max_conflict_windows: int = 16
