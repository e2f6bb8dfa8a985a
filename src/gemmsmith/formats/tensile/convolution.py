"""Tensile's convolution types and `Conv` sizes, as contractions.

A always holds the images that the filter slides over, so each of its spatial axes has two indices: a place
in the output and a tap of the filter. Going forward, with stride s, dilation d and padding p:

    D[n, k, o] = sum over c and f of A[n, c, s * o + d * f - p] * B[k, c, f]

BackwardWeights sums the same terms over n and o instead. BackwardData slides the mirrored filter over the
gradient of the output.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from gemmsmith.formats.tensile.document import Map, shown
from gemmsmith.formats.tensile.indices import Indices, ZeroPad
from gemmsmith.formats.tensile.size import IndexedSize
from gemmsmith.problem.problem import MAX_SIZE

_IMAGES = {2: ("NCHW", "NHWC", "CNHW"), 3: ("NCDHW", "NDHWC", "CNDHW")}
_WEIGHTS = {2: ("KCYX", "CKYX", "CYXK", "KYXC"), 3: ("KCZYX", "CKZYX", "CZYXK", "KZYXC")}
# Each setting's default, where -1 leaves it to the sizes, and its keys in a size: width first.
_SETTINGS = {
    "Spatial": (-1, ("w", "h", "d")),
    "Filter": (1, ("x", "y", "z")),
    "Stride": (1, ("v", "u", "#")),
    "Dilation": (1, ("j", "l", "^")),
    "PadStart": (0, ("q", "p", "$")),
    "PadEnd": (0, ("q_", "p_", "$_")),
}
HINTS = ("PackedSpatialDims", "PackedFilterDims", "UnrollOnChannel")
_KEYS = ("TensorAFormat", "TensorBFormat", "TensorDFormat", "GroupCount", *_SETTINGS, *HINTS)
_SIZE_KEYS = ("n", "c", "k", "g", "count", *(key for _, keys in _SETTINGS.values() for key in keys))
_PLACES, _TAPS = "WHD", "XYZ"

Settings = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Convolution:
    """Indices are named by the letters of the formats, with G for the group."""

    direction: str  # Forward, BackwardData or BackwardWeights.
    formats: dict[str, str]  # Of A, B and D, slowest first.
    settings: Settings
    groups: int
    hints: tuple[str, ...]

    @property
    def rank(self) -> int:
        return len(self.settings["Filter"])

    def _is_padded(self, axis: int) -> bool:
        overhangs = self.direction == "BackwardData" and self.settings["Filter"][axis] != 1
        return overhangs or bool(self.settings["PadStart"][axis] or self.settings["PadEnd"][axis])

    def _stored(self, name: str) -> str:
        """Return the tensor's axes, slowest first. The images that hold outputs have K channels."""
        axes = self.formats[name]
        if name == {"Forward": "d", "BackwardData": "a", "BackwardWeights": "b"}[self.direction]:
            axes = axes.replace("C", "K")
        if self.groups == 1:
            return axes
        return re.sub("[CK]", r"G\g<0>", axes, count=1) if "N" in axes else "G" + axes

    def _names(self, name: str) -> str:
        """Return the tensor's indices, slowest first. A tap that is always the only one needs none."""
        names = self._stored(name)
        for axis, (place, tap) in enumerate(zip(_PLACES[: self.rank], _TAPS, strict=False)):
            if self.settings["Filter"][axis] == 1 and not self._is_padded(axis):
                names = names.replace(tap, "")
            elif name == "a":
                names = names.replace(place, tap + place if self.settings["Stride"][axis] == 1 else place + tap)
        return names

    @cached_property
    def _numbered(self) -> str:
        return "".join(dict.fromkeys(self._names("d")[::-1] + self._names("b")))

    @cached_property
    def indices(self) -> Indices:
        a, b, d = (tuple(map(self._numbered.index, reversed(self._names(name)))) for name in "abd")
        pairs = (_PLACES[axis] + _TAPS[axis] for axis in range(self.rank) if self._is_padded(axis))
        pads = tuple(ZeroPad(*sorted(map(self._numbered.index, pair))) for pair in pairs)
        taps = tuple(self._numbered.index(tap) for tap in _TAPS if tap in self._numbered)
        return Indices(a, b, len(d), mirrored_b=taps * (self.direction == "BackwardData"), pads=pads)

    @property
    def skips_elements(self) -> bool:
        """Whether the fastest index of A may have a stride other than one."""
        setting = {"W": "Stride", "X": "Dilation"}.get(self._names("a")[-1])
        return setting is not None and self.settings[setting][0] != 1

    def size(self, entry: Map) -> IndexedSize:
        entry.only("key of a Conv size", _SIZE_KEYS)
        groups = _agreed(entry, "g", self.groups, 1)
        counts = {key.upper(): _agreed(entry, key, -1, 1) for key in "nck"}
        if counts["C"] % groups or counts["K"] % groups:
            raise entry.error(f"c and k must be multiples of the {groups} groups")
        stored = counts | {"G": groups, "C": counts["C"] // groups, "K": counts["K"] // groups}
        extents = dict(stored)
        windows = [self._window(entry, axis) for axis in range(self.rank)]
        for place, tap, window in zip(_PLACES, _TAPS, windows, strict=False):
            stored[place], extents[place], extents[tap] = window.length, window.places, window.taps
        steps, step = {}, 1
        for name in reversed(self._stored("a")):
            steps[name], step = step, step * stored[name]
        pads = []
        for axis, (place, tap, window) in enumerate(zip(_PLACES, _TAPS, windows, strict=False)):
            unit = steps[place]
            steps |= {place: unit * window.stride, tap: unit * window.dilation}
            if self._is_padded(axis):
                free, summed = sorted((place, tap), key=self._numbered.index)
                reach = extents[free] * steps[free] + (extents[summed] - 1) * steps[summed]
                pads.append((unit * window.pad, reach - unit * (window.pad + window.length)))
        strides = {f"a.{at}": steps[name] for at, name in enumerate(reversed(self._names("a")))}
        with entry.at():
            return IndexedSize.made(self.indices, [extents[name] for name in self._numbered], strides, pads)

    def example(self, holder: Map) -> IndexedSize:
        """Return a size for a search that gives no size."""
        entry, groups = Map(holder.path, holder.line), self.groups if self.groups > 0 else 2
        entry.update(n=2, c=8 * groups, k=16 * groups, g=groups)
        for (setting, (_, keys)), usual in zip(_SETTINGS.items(), (28, 3, 1, 1, 1, 1), strict=True):
            entry.update({key: usual for key, own in zip(keys, self.settings[setting], strict=False) if own < 0})
        return self.size(entry)

    def _window(self, entry: Map, axis: int) -> "_Window":
        given: dict[str, int] = {}
        for setting, (default, keys) in _SETTINGS.items():
            fixed = self.settings[setting][axis]
            takes_start = setting == "PadEnd" and fixed < 0 and entry.integer(keys[axis], -1) < 0
            given[setting] = given["PadStart"] if takes_start else _agreed(entry, keys[axis], fixed, abs(default))
        length, taps, stride, dilation, start, end = given.values()
        span = dilation * (taps - 1)
        if (places := (length + start + end - span - 1) // stride + 1) < 1:
            raise entry.error(f"the filter spans {span + 1}, but the padded image only {length + start + end}")
        if self.direction != "BackwardData":
            return _Window(length, places, taps, stride, dilation, start)
        if stride != 1:
            raise entry.error(f"{_STRIDED_GRADIENT}; use a stride of 1")
        return _Window(places, length, taps, 1, dilation, span - start)

    @property
    def refusal(self) -> str | None:
        is_strided = self.direction == "BackwardData" and max(self.settings["Stride"]) > 1
        return _STRIDED_GRADIENT if is_strided else None


_STRIDED_GRADIENT = "the data gradient of a strided convolution is not one contraction"


@dataclass(frozen=True)
class _Window:
    """One spatial axis of A: position stride * place + dilation * tap - pad, of `length` that are stored."""

    length: int
    places: int
    taps: int
    stride: int
    dilation: int
    pad: int


def _agreed(entry: Map, key: str, fixed: int, least: int) -> int:
    """Return a number that the size gives, or the problem type, or both alike."""
    own = entry.integer(key, -1)
    if own != -1 and fixed not in (-1, own):
        raise entry.error(f"{key} is {own}, but ConvolutionConfig fixes it at {fixed}; write N there to leave it open")
    if not least <= (value := fixed if own == -1 else own) <= MAX_SIZE:
        raise entry.error(f"a Conv size needs {key}, a whole number from {least} to {MAX_SIZE}")
    return value


def read_convolution(entry: Map, direction: str) -> Convolution:
    config = Map(entry.path, entry.line)
    parts = entry.get("ConvolutionConfig")
    for part in [parts] if isinstance(parts, Map) else entry.maps("ConvolutionConfig"):
        config.update(part)
        config.lines |= part.lines
    config.only("key of ConvolutionConfig", _KEYS)
    images = config.choice("TensorAFormat", _IMAGES[2] + _IMAGES[3])
    rank, weights = len(images) - 2, "d" if direction == "BackwardWeights" else "b"
    formats = {
        name: config.choice(f"Tensor{name.upper()}Format", _WEIGHTS[rank] if name == weights else _IMAGES[rank])
        for name in "abd"
    }
    if weights == "b" and not config.get("TensorDFormat"):
        formats["d"] = images
    settings = {key: _dimensions(config, key, default, rank) for key, (default, _) in _SETTINGS.items()}
    if (groups := config.integer("GroupCount", 1)) == 0 or not -1 <= groups <= MAX_SIZE:
        raise config.error(f"GroupCount is {groups}; it takes 1 or more, or -1 to leave it open", "GroupCount")
    return Convolution(direction, formats, settings, groups, tuple(key for key in HINTS if key in config))


def _dimensions(config: Map, key: str, default: int, rank: int) -> tuple[int, ...]:
    """`7x1` is 7 high and 1 wide, and N leaves a number to each size."""
    if not (value := config.get(key)):
        return (default,) * rank
    parts = (hex(value) if type(value) is int else str(value)).lower().split("x")  # YAML reads 0x3 as a number.
    if len(parts) != rank or not all(re.fullmatch("n|[0-9]{1,9}", part) for part in parts):
        raise config.error(f"{key} is {shown(value)}; it takes {rank} numbers, such as {'x'.join('3' * rank)}", key)
    numbers = tuple(-1 if part == "n" else int(part) for part in reversed(parts))
    if default and 0 in numbers:
        raise config.error(f"{key} takes {rank} numbers of at least 1, such as {'x'.join('3' * rank)}", key)
    return numbers
