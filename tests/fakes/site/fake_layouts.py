"""TensorRT's tensor formats, as the C arrays by which its headers define them."""

import numpy as np

# Whether channels come last, and how many of them make a vector.
LAYOUTS = {
    "LINEAR": (False, 1),
    "CHW16": (False, 16),
    "CHW32": (False, 32),
    "HWC": (True, 1),
    "HWC8": (True, 8),
    "DLA_HWC4": (True, 4),
}
_DLA_ROW_BYTES_AS_INT8 = 64


def store(layout, array):
    if layout == "LINEAR":
        return array
    last, width = LAYOUTS[layout]
    n, c, h, w = array.shape
    columns = -w % (_DLA_ROW_BYTES_AS_INT8 // width) if layout == "DLA_HWC4" else 0
    padded = np.pad(array, ((0, 0), (0, -c % width), (0, 0), (0, columns)))
    vectors = padded.reshape(n, -1, width, h, w + columns)
    return np.ascontiguousarray(vectors.transpose((0, 3, 4, 1, 2) if last else (0, 1, 3, 4, 2)))


def load(layout, flat, shape):
    numbered = store(layout, np.arange(1, flat.size + 1)[: int(np.prod(shape))].reshape(shape))
    positions = numbered.ravel()
    values = np.empty(int(np.prod(shape)), flat.dtype)
    values[positions[positions > 0] - 1] = flat[positions > 0]
    return values.reshape(shape)


def strides(layout, shape):
    """In vectors, for N, C, H and W."""
    last, width = LAYOUTS[layout]
    steps = [step // width for step in store(layout, np.empty(shape, "i1")).strides]
    return [steps[axis] for axis in ((0, 3, 1, 2) if last else (0, 1, 2, 3))]
