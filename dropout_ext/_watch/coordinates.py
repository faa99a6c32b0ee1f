"""For ``consistent=True``: a mask whose values follow the coordinates of the elements, whatever the tensor's sizes."""

from collections.abc import Sequence

from .._core.layout import Walk, layout_of


def by_coordinates(walk: Walk, shape: Sequence[int], batch_dims: tuple[int, ...], site: str) -> Walk:
    """Shares the mask along the batch, and makes the tensor a corner of a huge one whose shape follows its rank.

    A batch of one does not show where its batch dimension is. So that dimension gets its room in any case.
    """
    dims = [dim for dim in walk.order[walk.sampled :] if dim not in walk.shared]
    whole, room, skipped = list(shape), 2 ** (62 // max(len(dims), 1)), 1
    for dim in dims:
        whole[dim], skipped = (shape[dim], skipped * room) if dim in batch_dims else (skipped * room, 1)
    own = [dim for dim in dims if dim not in batch_dims]
    shared = tuple(sorted({*walk.shared, *batch_dims}))
    walk = Walk(walk.order, shared, walk.sampled, (*whole, *[0] * len(whole)) if own else ())
    if own and skipped > 1:
        fault = "has the examples along its last dimension"
    elif any(shape[dim] > room for dim in own):
        fault = f"has more than {room} entries along one dimension"
    elif not all(type(size) is int for size in shape):  # it is being traced, after a real pass
        return walk
    else:
        try:
            return layout_of(tuple(shape), *walk).walk
        except ValueError:
            fault = "has more than four dimensions besides the batch"
    raise ValueError(
        f"consistent=True cannot give {site or 'the model'} a mask that is the same for any padding: its input "
        f"of shape {tuple(shape)} {fault}. Leave it out with sites="
    )
