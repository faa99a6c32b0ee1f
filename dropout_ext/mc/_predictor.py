"""The public face of Monte Carlo dropout."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only, tree_unflatten

from .._core.checks import check_count
from .._core.keys import draw_key_tensor, make_key
from .._ops.fold_in import fold_in
from ._explanation import Explanation, batching_of, sites_of
from ._moments import TASKS, Moments, class_dim_of
from ._outputs import Selector, one_tensor, selected
from ._pass import Inputs
from ._prediction import Prediction, combined
from ._ranks import Ranks, fingerprint
from ._sampler import Draws, Sampler

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ALONE = Ranks(None)
_SAMPLES_TO_EXPLAIN = 16
_MOVABLE = Tensor, nn.utils.rnn.PackedSequence


def _checked_sites(sites: str | Iterable[str]) -> str | Sequence[str]:
    if isinstance(sites, str):
        return sites if sites in ("all", "last") else (sites,)
    names = tuple(sites) if isinstance(sites, Iterable) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"sites has to be 'all', 'last' or one or more names, but got {sites!r}")
    return names


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers for compiling and data parallelism, which would hide the model's operators."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod") if isinstance(model._modules, dict) else None
    return model if compiled is None else _unwrapped(compiled)


def _model_inputs(batch: Any) -> Any:
    return batch[0] if type(batch) in (tuple, list) else batch


class MCPredictor:
    """Monte Carlo dropout on an unmodified model: every dropout that training would run is on, all else in eval.

    Args:
        samples: Passes to draw, at least 2.
        seed: Fixes the samples of every call, whatever the chunk size or number of ranks, and leaves PyTorch's
            generator alone. Without it, each call takes a new key from that generator.
        task: ``"classification"``, ``"segmentation"``, ``"multilabel"`` or ``"regression"``.
        chunk_size: Samples to run at once. By default it suits the cache of a CPU, or fills a GPU.
        sites: ``"all"``, ``"last"`` (the last dropout call), or names of sites or modules, with ``*`` wildcards.
        stochastic_depth: Whether to sample stochastic depth too.
        output: An index, name or function that picks from the model's output. By default its ``logits``, or its
            only floating-point tensor.
        class_dim: Where the output has its classes. By default 1 for segmentation, and otherwise the last of at
            most two dimensions.
        probabilities: Whether the model returns probabilities rather than logits.
        group: A process group to share the work, each member of which makes the same calls with the same inputs.
    """

    def __init__(
        self,
        model: nn.Module,
        samples: int = 100,
        seed: int | None = None,
        task: str = "classification",
        chunk_size: int | None = None,
        *,
        sites: str | Iterable[str] = "all",
        stochastic_depth: bool = False,
        output: Selector = None,
        class_dim: int | None = None,
        probabilities: bool = False,
        group: "ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
        check_count("samples", samples, 2)
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1)
        if seed is not None:
            make_key(seed)
        if task not in TASKS:
            raise ValueError(f"task has to be one of {TASKS}, but got {task!r}")
        if class_dim is not None and (task not in TASKS[:2] or not isinstance(class_dim, int)):
            raise ValueError(f"class_dim is an integer for the tasks {TASKS[:2]}, but got {class_dim!r} for {task!r}")
        if probabilities and task == "regression":
            raise ValueError("probabilities=True has no meaning for regression")
        if not (output is None or isinstance(output, (int, str)) or callable(output)):
            raise TypeError(f"output has to be an index, a name or a function, but got {output!r}")
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"group has to be a ProcessGroup that includes this process, but got {group!r}")
        self.model, self.samples, self.seed, self.chunk_size = model, samples, seed, chunk_size
        self._task, self._class_dim, self._probabilities, self._output = task, class_dim, probabilities, output
        self._sampler = Sampler(_checked_sites(sites), stochastic_depth)
        self._ranks = Ranks(group)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Prediction:
        """Statistics of the model's output for these inputs. The samples are never all held at once."""
        return self._predict(args, kwargs, self._key(), self._ranks)

    def sample(self, /, *args: Any, **kwargs: Any) -> Any:
        """The raw draws: the model's output, or what ``output`` picks, with a leading dimension of samples.

        Anything in it other than tensors, numbers and strings becomes None.
        """
        draws = self._draws(args, kwargs, selected, self._key(), self._ranks)
        stacked = [torch.cat(parts) for parts in zip(*draws, strict=True)]
        if self._ranks.size > 1:
            shares = zip(*self._ranks.gathered([x.cpu() for x in stacked]), strict=True)
            stacked = [torch.cat(parts).to(own.device) for parts, own in zip(shares, stacked, strict=True)]
        tensors = iter(stacked)
        leaves = [
            next(tensors) if isinstance(x, Tensor) else x if isinstance(x, (int, float, str)) else None
            for x in draws.first.leaves
        ]
        return tree_unflatten(leaves, draws.first.structure)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Each site with its rate and state, and how a call with these inputs is batched. It draws a few samples."""
        inputs = self._inputs(args, kwargs, selected)
        draws = Draws(self._sampler, inputs, [self.seed or 0, 0], range(_SAMPLES_TO_EXPLAIN), self.chunk_size)
        if draws.is_random():
            for _ in draws:
                pass
        chunk_size = None if draws.why_looped or draws.replay is None else draws.chunk_size
        return Explanation(sites_of(self._sampler.plan, draws), chunk_size, batching_of(draws, self._sampler.unbatched))

    def predict_loader(
        self,
        loader: Iterable,
        *,
        inputs: Callable[[Any], Any] = _model_inputs,
        progress: bool = True,
        split: str = "batches",
    ) -> Prediction:
        """The predictions for all batches, each with fresh masks, joined along dimension 0 on the CPU.

        ``inputs`` turns a batch into a tensor, a tuple of arguments or a dict of keyword arguments, which are moved
        to the model's device. By default it takes the first item of a tuple or list, and any other batch whole.
        With a group, every rank reads the same batches, and they ``split`` the ``"batches"`` or the ``"samples"``.
        """
        if split not in ("batches", "samples"):
            raise ValueError(f"split has to be 'batches' or 'samples', but got {split!r}")
        ranks, key = self._ranks, self._key()
        dealers, helpers = (ranks, _ALONE) if split == "batches" else (_ALONE, ranks)
        device = next(chain(self.model.parameters(), self.model.buffers()), torch.empty(0)).device
        own, digests = {}, []
        for index, batch in enumerate(_with_progress(loader, progress and ranks.rank == 0)):
            chosen = inputs(batch)
            chosen = dict(chosen) if isinstance(chosen, Mapping) else chosen
            if dealers.size > 1:
                digests.append(fingerprint(chosen))
            if index % dealers.size == dealers.rank:
                chosen = tree_map_only(_MOVABLE, lambda x: x.to(device), chosen, lambda x: isinstance(x, _MOVABLE))
                args, kwargs = ((), chosen) if isinstance(chosen, dict) else (_as_arguments(chosen), {})
                own[index] = self._predict(args, kwargs, fold_in(key, index), helpers).to("cpu")
        dealers.check_same(digests, "batches, in the same order")
        parts = {index: part for share in dealers.gathered(own) for index, part in share.items()}
        if not parts:
            raise ValueError("the loader has no batches")
        return combined([parts[index] for index in sorted(parts)], _joined)

    def _key(self) -> Tensor:
        key = draw_key_tensor(torch.device("cpu")) if self.seed is None else make_key(self.seed, device="cpu")
        return self._ranks.gathered(key)[0]

    def _inputs(self, args: tuple, kwargs: dict[str, Any], select: Callable[..., Any]) -> Inputs:
        model = _unwrapped(self.model)
        return Inputs(model, dict(model.named_modules()), args, kwargs, partial(select, selector=self._output))

    def _draws(self, args: tuple, kwargs: dict[str, Any], select: Callable, key: Tensor, ranks: Ranks) -> Draws:
        check_count("samples", self.samples, max(2, ranks.size))
        if ranks.size > 1:
            ranks.check_same((self.samples, fingerprint((args, kwargs))), "inputs and number of samples")
        inputs = self._inputs(args, kwargs, select)
        draws = Draws(self._sampler, inputs, key.tolist(), ranks.share(self.samples), self.chunk_size)
        if not draws.first.outputs:
            raise ValueError("the model's output has no tensor in a tuple, list or dict: pick one with output=")
        if not draws.is_random():
            sites = sites_of(self._sampler.plan, draws)
            if not sites:
                raise RuntimeError("no dropout runs in this model on these inputs, even in train mode")
            states = "; ".join(
                f"{site.name}: {'the output does not use it' if site.on else site.note}" for site in sites
            )
            raise RuntimeError(f"no dropout changes the output, so every sample would be the same ({states})")
        return draws

    def _predict(self, args: tuple, kwargs: dict[str, Any], key: Tensor, ranks: Ranks) -> Prediction:
        draws = self._draws(args, kwargs, one_tensor, key, ranks)
        self._check_logits(draws)
        moments = Moments(self._task, self._class_dim, self._probabilities, draws.first.outputs[0])
        for (chunk,) in draws:
            moments.add(chunk)
        return moments.result(self.samples, ranks)

    def _check_logits(self, draws: Draws) -> None:
        """A second softmax would give plausible but wrong numbers."""
        if self._probabilities:
            if ((first := draws.first.outputs[0]) < 0).logical_or(first > 1.001).any():
                raise ValueError(
                    f"probabilities=True, but the output is outside [0, 1]: {first.min()} to {first.max()}"
                )
            return
        if self._task == "regression":
            return
        source = draws.first.slots[0]
        for step in reversed(draws.first.tape.steps):
            if source in step.results:
                if (name := step.name.strip("_")) in ("softmax", "sigmoid"):
                    raise ValueError(f"the model ends in a {name}: pass probabilities=True, or return its logits")
                if any(slot and slot.nbytes for slot in step.results):
                    return
                source = step.reads[0]  # the step only views its input


def _with_progress(loader: Iterable, shown: bool) -> Iterator:
    from tqdm.auto import tqdm  # slow to import

    return iter(tqdm(loader, desc="MC dropout", unit="batch", disable=not shown))


def _as_arguments(inputs: Any) -> tuple:
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)


def _joined(parts: list[Tensor]) -> Tensor:
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise ValueError(f"batches give outputs of different shapes, {sorted(shapes)}: call the predictor on each")
    return torch.cat([torch.atleast_1d(part) for part in parts])


def mc_dropout_predict(
    model: nn.Module, x: Tensor, n_samples: int = 100, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and standard deviation of the softmax outputs, and that deviation averaged over the classes.

    ``options`` go to `MCPredictor`. For repeated calls make one of those, which finds the model's sites only once.
    """
    result = MCPredictor(model, n_samples, **options)(x)
    task = options.get("task", "classification")
    dim = class_dim_of(task, options.get("class_dim"), result.std.shape) if task in TASKS[:2] else -1
    return result.mean, result.std, result.std.mean(dim)
