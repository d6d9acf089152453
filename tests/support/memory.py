"""What torch allocates during a call."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile


def with_peak_bytes(work):
    """The result of `work()`, and the most bytes that its tensors held at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        result = work()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, max(accumulate((event.nbytes() for event in events), initial=0))
