"""Making a stored weight, updating it in place, and reading it back."""

import torch
from torch import Tensor

from kernel_routes.cuda import upload
from kernel_routes.formats import tiling
from kernel_routes.formats.fp13 import Fp13Weight
from kernel_routes.formats.packed import PackedWeight, choose_base, layout_of
from kernel_routes.formats.stored import (
    Stored,
    StoredWeight,
    Survey,
    UnfitWeightError,
    require_stored,
    unpack_bands,
)
from kernel_routes.kernels.formats.pack import encode, survey


def _require_source(kind: type[StoredWeight], weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"A weight must be a tensor, not a {type(weight).__name__}.")
    if weight.dtype not in kind.source_dtypes:
        names = " and ".join(str(dtype).removeprefix("torch.") for dtype in kind.source_dtypes)
        raise TypeError(f"Only {names} weights can be packed, not {weight.dtype}.")
    if weight.ndim not in (2, 3) or weight.numel() == 0:
        raise ValueError(
            "A weight must be a non-empty matrix, or a stack of them, "
            f"not of shape {list(weight.shape)}."
        )


def allocate(kind: type[Stored], weight: Tensor, found: Survey, *, keep_original: bool) -> Stored:
    """An empty weight for `write`. It is separate so that callers can pick the memory pool."""
    if keep_original and weight.stride(-1) != 1:
        raise ValueError("An unpacked weight that is kept must have contiguous rows.")
    data = torch.zeros(found.nbytes, dtype=torch.uint8, device=weight.device)
    return kind(data, tuple(weight.shape), weight.detach() if keep_original else None, weight.dtype)


def write(stored: StoredWeight, weight: Tensor, found: Survey) -> UnfitWeightError | None:
    """If the values do not fit, this returns why, and kernels then read the unpacked weight."""
    refusal = stored.refusal(found)
    # Should this be interrupted, kernels read the unpacked weight and not half a copy.
    stored.header.zero_()
    if refusal is None:
        encode(stored, weight.detach(), found)
    words = stored.header_words(found.base)
    if refusal is not None:
        words[0] = 0  # The buffer is not current.
    # A blocking copy: kernels read a stored weight without waiting for their predecessor.
    stored.header.copy_(torch.tensor(words, dtype=torch.int32, device="cpu"))
    stored.watch_original(is_current=True)
    return refusal


def store(kind: type[Stored], weight: Tensor, *, keep_original: bool = False) -> Stored:
    _require_source(kind, weight)
    found = survey(kind, weight.detach())
    if found.refusal:
        raise found.refusal
    stored = allocate(kind, weight, found, keep_original=keep_original)
    write(stored, weight, found)
    return stored


def repack(packed: StoredWeight, weight: Tensor, *, grow: bool = False) -> bool:
    """Updates the weight in place, with any kept unpacked one, and says whether the values fit.

    If they did not, GEMMs read the unpacked weight until a later update fits. If none is kept,
    UnfitWeightError is raised and the old values stay whole. With `grow`, a packed weight
    takes more memory where it must, and captured graphs follow.
    """
    require_stored(packed)
    _require_source(type(packed), weight)
    if (weight.shape, weight.dtype, weight.device) != (packed.shape, packed.dtype, packed.device):
        raise ValueError(
            f"The update is {weight.dtype} {list(weight.shape)} on {weight.device}, "
            f"but the packed weight is {packed.dtype} {list(packed.shape)} on {packed.device}."
        )
    found = survey(type(packed), weight.detach())
    if grow and found.refusal is None:
        packed.make_room(found)
    if packed.original is None:
        if refusal := packed.refusal(found):
            raise refusal
    elif not packed.original.is_set_to(weight):
        packed.original.copy_(weight.detach())
    return write(packed, weight, found) is None


def can_repack_in_bands(stored: StoredWeight) -> bool:
    is_matrix = isinstance(stored, PackedWeight) and len(stored.shape) == 2
    return is_matrix and stored.dtype == torch.bfloat16 and stored.original is None


def repack_in_bands(packed: StoredWeight, source: Tensor) -> None:
    """As `repack` with `grow`, from any device, with no whole copy. Rows it lacks are zeros."""
    assert isinstance(packed, PackedWeight)
    base = choose_base(source)
    patches = []
    count = 0
    tiles, index = packed.sections()[:2]
    packed.header.zero_()
    for (rows,), span in tiling.bands(packed.shape, packed.device):
        band = packed.data.new_zeros(rows.stop - rows.start, packed.shape[1], dtype=packed.dtype)
        upload.copy(band[: len(source[rows])], source[rows])
        worst = Survey(layout_of(*band.shape).nbytes(len(tiles[span]) * tiling.LANES), base=base)
        piece = allocate(PackedWeight, band, worst, keep_original=False)
        encode(piece, band, worst)
        tiles[span], index[span], room = piece.sections()
        lanes, first = index[span][-1].tolist()
        band_count = first + (lanes % 2**32).bit_count()
        patches.append(room[:band_count].clone())
        index[span, 1] += count
        count += len(patches[-1])
    packed.make_room(Survey(packed.nbytes, base=base, patch_count=count))
    torch.cat(patches, out=packed.sections()[2][:count])
    packed.header.copy_(torch.tensor(packed.header_words(base), dtype=torch.int32, device="cpu"))


def follow_original(stored: StoredWeight) -> None:
    """Repacks if torch has seen a write to the unpacked weight, which large batches would read."""
    if stored.original is None or not stored.has_original_changed():
        return
    if stored.data.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The kept unpacked weight has changed. Call repack before the capture.")
    repack(stored, stored.original)


def unpack(packed: StoredWeight) -> Tensor:
    """The weight as the kernel reads it: after `pack`, what was packed, bit for bit."""
    require_stored(packed)
    follow_original(packed)
    weight = torch.empty(packed.shape, dtype=packed.dtype, device=packed.device)
    for band, values in unpack_bands(packed):
        weight[band] = values
    return weight


def pack(weight: Tensor, *, keep_original: bool = False) -> PackedWeight:
    """Packs any BF16 matrix or stack of matrices, or an FP16 one that was cast from BF16.

    With `keep_original`, the result refers to `weight` as well, and follows writes to it.
    """
    return store(PackedWeight, weight, keep_original=keep_original)


def pack_fp13(weight: Tensor, *, keep_original: bool = False) -> Fp13Weight:
    """Changes only values below 2^-14, by at most fp13.MAX_ERROR, or raises UnfitWeightError."""
    return store(Fp13Weight, weight, keep_original=keep_original)
