"""Orders ZeRO-3's gathers after changes to the shards.

With ``overlap_comm``, DeepSpeed's default, it gathers on a stream that waits for no other.
"""

from typing import Any

from deepspeed import get_accelerator


def order_gathers(gatherer: Any) -> None:
    """Make a model's later gathers wait for all that is on the current stream. The host goes on."""
    if not get_accelerator().is_synchronized_device():
        event = get_accelerator().Event()
        event.record()
        gatherer.get_param_coordinator().wait_for_external_allgather_dependencies([event])


def finish_writes() -> None:
    """Wait for the current stream, where there is no link to the stream of the gathers."""
    if not get_accelerator().is_synchronized_device():
        get_accelerator().current_stream().synchronize()
