"""Subcommands that describe the installation."""

from mmcore.cli.terminal import print_line


def print_system_info() -> None:
    """Print the version, the CPU target and the thread count."""
    from mmcore import __version__, _native

    available_targets = ", ".join(_native.get_available_targets())
    openmp_status = "with OpenMP" if _native.has_openmp() else "no OpenMP"
    print_line(f"mmcore {__version__}")
    print_line(f"CPU target: {_native.get_cpu_target()} (available: {available_targets})")
    print_line(f"threads: {_native.get_thread_count()} ({openmp_status})")
