"""A 2-D convolution as one contraction, in either memory format, with no padded copy of the image.

python examples/convolution.py          # On the GPU if there is one, else emulated. It checks itself against PyTorch.
"""

import torch

import gemmsmith


def conv2d(image, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, **options):
    """Like `torch.nn.functional.conv2d`. The result is channels-last if the image is."""
    (batch, _, *area), (filters, _, *taps) = image.shape, weight.shape
    geometry = zip(area, taps, stride, padding, dilation, strict=True)
    height, width = ((size + 2 * pad - gap * (count - 1) - 1) // step + 1 for size, count, step, pad, gap in geometry)
    order = torch.channels_last if image.stride(1) == 1 else torch.contiguous_format
    out = torch.empty((batch, filters, height, width), dtype=image.dtype, device=image.device, memory_format=order)
    row = f"({stride[0]}*h + {dilation[0]}*r - {padding[0]})"
    column = f"({stride[1]}*w + {dilation[1]}*s - {padding[1]})"
    gemmsmith.einsum(
        f"n g c {row} {column}, g k c r s -> n g k h w",
        image.unflatten(1, (groups, -1)),
        weight.unflatten(0, (groups, -1)),
        bias=None if bias is None else bias.view(groups, -1, 1, 1),
        out=out.unflatten(1, (groups, -1)),  # Its shape gives the sizes of h and w.
        **options,
    )
    return out


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    image, weight, bias = (
        torch.randint(-2, 3, shape, device=device).half() for shape in ((2, 16, 14, 15), (32, 16, 3, 3), (32,))
    )
    image, weight = (each.contiguous(memory_format=torch.channels_last) for each in (image, weight))
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    result = conv2d(image, weight, bias, **geometry, activation="relu")
    expected = torch.nn.functional.conv2d(image.double(), weight.double(), bias.double(), **geometry).relu()
    wrong = int((result != expected).sum())  # Sums of small integers are exact.
    print(
        f"{tuple(image.shape)} * {tuple(weight.shape)} -> {tuple(result.shape)}: {wrong} elements differ from PyTorch"
    )
    return wrong


if __name__ == "__main__":
    raise SystemExit(main() > 0)
