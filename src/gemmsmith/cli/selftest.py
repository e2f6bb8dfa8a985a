"""`gemmsmith selftest`: one product of each kind on the card at hand, each checked against float64."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from typer import Option

from gemmsmith import __version__
from gemmsmith.cli.options import ProblemFlags
from gemmsmith.cli.output import DeviceFlag, JsonFlag, TargetFlag, finish
from gemmsmith.errors import DeviceError, Error, Unsupported, unknown
from gemmsmith.runtime import Device, open_device, prepare
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.host import check, mistakes, sample_call
from gemmsmith.runtime.scalars import scalar_arguments

_TYPES = ("bf16", "f16", "f32", "tf32", "f64", "i8", "c64", "e4m3", "e5m2fnuz", "mxfp8", "mxfp6", "mxfp4")
_CASES: dict[str, dict[str, Any]] = {
    **{dtype: {"dtype": dtype} for dtype in _TYPES},
    **{f"layout {layout}": {"layout": layout} for layout in ("rrr", "crc", "ccr")},
    "block scales": {"dtype": "e4m3_1x128", "dtype_b": "e4m3_128x128"},
    "sparse": {"sparse": "b"},
    "odd sizes": {"m": 67, "n": 35, "k": 133},
    "one row": {"m": 1},
    "batch": {"batch": 3, "m": 72},
    "groups": {"batch": 4, "batching": "rows"},
    "epilogue": {"alpha": "2", "beta": "-1", "bias": True, "activation": "gelu", "aux": True, "amax": True},
    "backward": {"activation": "dgelu", "bias_gradient": "d"},
    "split k": {"settings": ["split_k=3"]},
    "split k in one kernel": {"settings": ["split_k=3", "split_algorithm=MultipleBufferSingleKernel"]},
    "atomic split k": {"settings": ["split_k=3", "split_algorithm=SingleBuffer"], "out_dtype": "f32"},
    "stream k": {"settings": ["stream_k=2"]},
}
_TIMING = "timing"


def selftest(
    target: TargetFlag = None,
    device: DeviceFlag = None,
    only: Annotated[list[str] | None, Option(metavar="CHECK", help="Run just this check. May be repeated.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a GPU: every type, layout and way of splitting K, against float64, and then timing.

    Example: gemmsmith selftest --device emulator --only bf16
    """
    opened = _open(target, device)
    checks = dict(_checks(opened))
    for name in set(only or ()) - set(checks):
        raise unknown("check", name, checks)
    if not as_json:
        print(f"gemmsmith {__version__}: {opened.target.name} on {opened.name} ({opened.chip.name})", flush=True)
    results = []
    for name in only or checks:
        if not as_json:  # The name comes first, since a card that faults takes the process with it.
            print(f"{name:24}", end="", flush=True)
        results.append({"name": name, **_outcome(checks[name])})
        if not as_json:
            print("{result} {detail}".format(**results[-1]).strip(), flush=True)
    passed, failed, skipped = (sum(r["result"] == word for r in results) for word in ("passed", "FAILED", "skipped"))
    is_sound = bool(passed) and not failed
    record = {"passed": is_sound, "target": opened.target.name, "device": opened.name, "checks": results}
    finish(as_json, record, f"{passed} passed, {failed} failed, {skipped} skipped", passed=is_sound)


def _open(target: str | None, device: str | None) -> Device:
    """Never the emulator unasked, since that would say nothing about the card."""
    if device is not None or not (found := open_device(target)).is_emulated:
        return found if device is None else open_device(target, device)
    reasons = []
    for kind in ("cuda", "hip"):
        try:
            open_device(target, kind)
        except Error as error:
            reasons.append(f"\n  {kind}: {error}")
    raise DeviceError(
        f"there is no GPU to check; `--device emulator` checks the rest of the installation{''.join(reasons)}"
    )


def _checks(device: Device) -> Iterator[tuple[str, Callable[[], list[str]]]]:
    # Ragged on every axis. A GPU gets enough tiles to fill it, since races need company.
    side = 64 * (1 if device.is_emulated else math.isqrt(device.chip.compute_units))
    plain = ProblemFlags(m=side + 8, n=side - 24, k=side // 2 + 232)
    for name, changes in _CASES.items():
        yield name, partial(_product, device, replace(plain, **changes))
    if isinstance(device, Gpu):
        yield _TIMING, partial(_replayed, device, replace(plain, **_CASES["split k in one kernel"]))


def _outcome(run: Callable[[], list[str]]) -> dict[str, str]:
    try:
        faults = run()
    except Unsupported as refusal:
        return {"result": "skipped", "detail": str(refusal)}
    except DeviceError as error:
        faults = [str(error)]
    return {"result": "FAILED" if faults else "passed", "detail": "; ".join(faults)}


def _product(device: Device, flags: ProblemFlags) -> list[str]:
    """Twice, since the second call meets the workspace as the first left it."""
    prepared = prepare(flags.problem(), device, fixed=flags.fixed())
    calls = (sample_call(prepared.problem, seed, integers=False, **flags.scalars()) for seed in range(2))
    return [fault for call in calls for fault in check(prepared, call)]


def _replayed(device: Gpu, flags: ProblemFlags) -> list[str]:
    """Run the product as tuning does it: captured on a stream, and replayed between two events."""
    prepared = prepare(flags.problem(), device, fixed=flags.fixed())
    call = sample_call(prepared.problem)
    expected = call.expected()
    scalars = scalar_arguments(prepared.problem.type, call.scalars)
    with device.holding(call.arrays, ["d"]) as held, device.stream() as stream:
        replay = stream.timer(lambda: prepared.run(held, scalars, stream.handle))
        microseconds = min(replay(), replay())
    return mistakes(expected) + ([] if microseconds > 0 else [f"the events measured {microseconds} us"])
