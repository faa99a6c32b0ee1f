"""The public face of Monte Carlo dropout."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._core.checks import check_count
from .._core.keys import draw_key_tensor, make_key
from .._watch import Choice, ModelCall, Stream, tensors_among, unwrapped
from . import _collect, _loader, _options
from ._draws import Chunk, Draws
from ._explanation import Explanation, batching_of, sites_of
from ._outputs import Selector, one_tensor, selected
from ._prediction import Prediction
from ._ranks import ALONE, Ranks, fingerprint
from ._statistics import Head, Statistics, ValueCheck, with_samples

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SAMPLES_TO_EXPLAIN = 16
# Whatever these make is taken to be logits, unless it sums to 1.
_LINEAR_LAYERS = ("linear", "addmm", "mm", "bmm", "matmul", "einsum", "conv1d", "conv2d", "conv3d", "batch_norm")


class MCPredictor:
    """Monte Carlo dropout on an unmodified model: every dropout that training would run is on, all else in eval.

    The samples are those of a plain loop over the model, or else the call raises and names the cause. The model and
    the inputs are left as they were. One predictor can serve several threads.

    Args:
        samples: Passes to draw, at least 2. With a ``tolerance``, it is the most.
        seed: Fixes the samples of every call, whatever the chunk size or number of ranks, and leaves PyTorch's
            generator alone. Without it, each call takes a new key from that generator.
        task: ``"classification"``, ``"segmentation"``, ``"multilabel"`` or ``"regression"``.
        chunk_size: Samples to run at once. By default it suits the cache of a CPU, or fills a GPU.
        sites: ``"all"``, ``"last"`` (the last dropout call), or names of sites or modules, with ``*`` wildcards.
        rates: New rates for the sites that such names match, even for those whose own rate is 0.
        insert: Adds dropout at these rates after the modules with these names.
        stochastic_depth: Whether to sample stochastic depth too.
        consistent: Whether each sample uses one mask for all examples and batches, as `batch_bald` needs.
        method: The model's method to call, such as ``"generate"``.
        output: An index, name or function that picks from the model's output. By default its ``logits``, or its
            only floating-point tensor. A dict of those gives a dict of results from one set of samples, and
            ``task``, ``class_dim`` and ``probabilities`` may then be dicts too.
        class_dim: Where the output has its classes. By default 1 for segmentation, and otherwise the last of two.
        probabilities: Whether the model returns probabilities. By default it has to return logits, and an output
            that looks like probabilities is refused.
        quantiles: Levels in [0, 1] for ``result.quantiles``. They need all samples in memory.
        tolerance: Stops once every standard error is below it, but not before rare drops have had time to show.
        group: A process group to share the work, each member of which makes the same calls with the same inputs.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 3))
        >>> result = dx.MCPredictor(model, samples=100)(torch.randn(4, 8))
        >>> result.mean.shape, result.mutual_information.shape
        (torch.Size([4, 3]), torch.Size([4]))
    """

    def __init__(
        self,
        model: nn.Module,
        samples: int = 100,
        seed: int | None = None,
        task: str | Mapping[str, str] = "classification",
        chunk_size: int | None = None,
        *,
        sites: str | Iterable[str] = "all",
        rates: Mapping[str, float] | None = None,
        insert: Mapping[str, float] | None = None,
        stochastic_depth: bool = False,
        consistent: bool = False,
        method: str = "forward",
        output: Selector | Mapping[str, Selector] = None,
        class_dim: int | Mapping[str, int] | None = None,
        probabilities: bool | Mapping[str, bool] | None = None,
        quantiles: Sequence[float] | None = None,
        tolerance: float | None = None,
        group: "ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model has to be an nn.Module, but got {type(model).__name__}")
        check_count("samples", samples, 2)
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1)
        if seed is not None:
            make_key(seed)
        if not (isinstance(method, str) and callable(getattr(unwrapped(model), method, None))):
            raise ValueError(f"method has to name a method of the model, but {type(model).__name__} has no {method!r}")
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"group has to be a ProcessGroup that includes this process, but got {group!r}")
        _options.check_tolerance(tolerance)
        rates, insert = _options.checked_rates("rates", rates), _options.checked_rates("insert", insert)
        for pattern in insert:
            if not any(name and fnmatchcase(name, pattern) for name, _ in unwrapped(model).named_modules()):
                raise ValueError(f"insert: {pattern!r} matches none of the names in model.named_modules()")
        self.model, self.samples, self.seed, self.chunk_size = model, samples, seed, chunk_size
        self._choice = Choice(_options.checked_sites(sites), stochastic_depth, rates, insert)
        self._heads, self._output = _options.checked_heads(output, task, class_dim, probabilities), output
        self._consistent, self._method = consistent, method
        self._quantiles, self._tolerance = _options.checked_quantiles(quantiles), tolerance
        self._ranks = Ranks(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sampler" in state:  # from release 0.1.0
            head = Head(state.pop("_task"), state.pop("_class_dim"), state.pop("_probabilities") or None)
            state |= {"_choice": state.pop("_sampler"), "_heads": {None: head}, "_method": "forward"}
            state |= {"_consistent": False, "_quantiles": None, "_tolerance": None}
        vars(self).update(state)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A `Prediction` for these inputs, or a dict of them if ``output`` is one."""
        draws = self._draws(args, kwargs, self._summarised, self._stream(), self._ranks)
        results = self._predict(draws, self._ranks)
        return results.get(None, results)

    def sample(self, /, *args: Any, **kwargs: Any) -> Any:
        """The raw draws: the model's output, or what ``output`` picks, with a leading dimension of samples.

        A tensor whose shape differs between samples, and a Python value that does, becomes a list with an entry for
        each sample. Objects other than tensors, arrays, numbers, strings and containers of those become None.
        """
        ranks = self._ranks
        chunks: Iterable[Chunk] = self._raw_draws(args, kwargs).chunks(ranks.share(self.samples))
        return _collect.collected(
            _collect.from_all_ranks(chunks, ranks.gathered) if ranks.size > 1 else chunks, self.samples
        )

    def chunks(self, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The draws of `sample`, a chunk at a time, for statistics of your own. In a group, a rank gets its share."""
        return map(_collect.as_output, self._raw_draws(args, kwargs).chunks(self._ranks.share(self.samples)))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Each site with its rate and state, and how a call with these inputs is batched. It draws a few samples."""
        call = self._call(args, kwargs, partial(selected, selector=self._output), Stream(self.seed or 0, 0))
        draws = Draws(replace(call, lists_sites=True), self.chunk_size, self._consistent)
        for _ in draws.chunks(range(_SAMPLES_TO_EXPLAIN if draws.is_random() else 0)):
            pass
        return Explanation(sites_of(draws), None if draws.why_looped else draws.chunk_size, batching_of(draws))

    def export(self, /, *example_args: Any, **example_kwargs: Any) -> nn.Module:
        """A plain module that gives this predictor's result, for inputs of these shapes and any batch size.

        It holds none of the model's Python, shares the model's parameters, and draws fresh masks on every call. It
        works under ``torch.compile``, ``torch.export`` and autograd, and never waits for a GPU. It runs all samples
        at once, or ``chunk_size`` of them if that was given. A model that has to run once a sample is refused.
        """
        from ._export import exported  # imports PyTorch's tracer

        if self._tolerance is not None or self._consistent:
            raise ValueError("an exported module draws a fixed number of fresh masks: drop tolerance= and consistent=")
        draws = self._draws(example_args, example_kwargs, self._summarised, Stream(0, 0), ALONE)
        self._predict(draws, ALONE)  # for its checks of the output, which the module cannot make
        return exported(draws, self._heads, self.samples, self.chunk_size, self._quantiles)

    def predict_loader(
        self,
        loader: Iterable,
        *,
        inputs: Callable[[Any], Any] = _loader.model_inputs,
        keep_samples: bool = False,
        progress: bool = True,
        split: str = "batches",
    ) -> Any:
        """The predictions for all batches, joined on the CPU. If their shapes differ, each statistic is a list.

        Args:
            loader: Any iterable of batches, each with its examples along dimension 0.
            inputs: Turns a batch into a tensor, a tuple of arguments or a dict of keyword arguments, which are moved
                to the model's device. By default it takes the first item of a tuple or list, and any other batch whole.
            keep_samples: Makes ``result.samples`` the probabilities of every sample, of shape (samples, examples, ...).
            progress: Whether to show a progress bar.
            split: In a group, all ranks read the same batches, and split the ``"batches"`` or the ``"samples"``.
        """
        if split not in ("batches", "samples"):
            raise ValueError(f"split has to be 'batches' or 'samples', but got {split!r}")
        if keep_samples and self._tolerance is not None:
            raise ValueError("keep_samples needs equally many samples of each batch, so it cannot go with tolerance=")
        ranks, stream = self._ranks, self._stream()
        dealers, helpers = (ranks, ALONE) if split == "batches" else (ALONE, ranks)
        device = next(chain(self.model.parameters(), self.model.buffers()), torch.empty(0)).device
        own, digests, shapes = {}, [], {}
        for index, batch in enumerate(_loader.with_progress(loader, progress and ranks.rank == 0)):
            chosen = inputs(batch)
            if dealers.size > 1:
                digests.append(fingerprint(chosen))
            if index % dealers.size == dealers.rank:
                masks = stream if self._consistent else stream.folded(index)
                draws = self._draws(*_loader.as_arguments(chosen, device), self._summarised, masks, helpers)
                for place, shape in draws.own_draws().items() if self._consistent else ():
                    if shapes.setdefault(place, shape) != shape:
                        raise ValueError(
                            f"consistent=True cannot give all batches the same noise at {place[0]}, where the model "
                            f"draws {tuple(shapes[place])} numbers for one batch and {tuple(shape)} for another"
                        )
                own[index] = self._parts(draws, self._predict(draws, helpers, keep_samples))
        dealers.check_same(digests, "batches, in the same order")
        parts = {index: part for share in dealers.gathered(own) for index, part in share.items()}
        if not parts:
            raise ValueError("the loader has no batches")
        results = {name: _loader.joined([parts[index][name] for index in sorted(parts)]) for name in self._heads}
        return results.get(None, results)

    def _parts(self, draws: Draws, results: dict[str | None, Prediction]) -> dict[str | None, _loader.Part]:
        parts = {}
        for index, (name, head) in enumerate(self._heads.items()):
            class_dim = head.class_dim_in(results[name].mean.shape)
            parts[name] = _loader.Part(
                results[name].to("cpu"), _loader.batch_dim_of(draws, index, class_dim), class_dim
            )
        return parts

    def _stream(self) -> Stream:
        key = draw_key_tensor(torch.device("cpu")) if self.seed is None else make_key(self.seed, device="cpu")
        return Stream(*self._ranks.gathered(key.tolist())[0])

    @property
    def _summarised(self) -> Callable[[Any], list[Tensor]]:
        """It holds the selectors themselves, so that a pass can point their closures at its copy of the model."""
        selectors = list(self._output.values()) if isinstance(self._output, Mapping) else [self._output]
        return lambda output: [one_tensor(output, selector) for selector in selectors]

    def _call(self, args: tuple, kwargs: dict[str, Any], select: Callable[[Any], Any], stream: Stream) -> ModelCall:
        return ModelCall(unwrapped(self.model), args, kwargs, self._choice, stream, self._method, select)

    def _raw_draws(self, args: tuple, kwargs: dict[str, Any]) -> Draws:
        return self._draws(args, kwargs, partial(selected, selector=self._output), self._stream(), self._ranks)

    def _draws(self, args: tuple, kwargs: dict[str, Any], select: Callable, stream: Stream, ranks: Ranks) -> Draws:
        check_count("samples", self.samples, max(2, ranks.size))
        if ranks.size > 1:
            ranks.check_same((self.samples, fingerprint((args, kwargs))), "inputs and number of samples")
        draws = Draws(self._call(args, kwargs, select, stream), self.chunk_size, self._consistent)
        if not (draws.first.outputs or draws.why_looped):
            raise ValueError("the model's output has no tensor in a tuple, list or dict: pick one with output=")
        if not draws.is_random():
            draws = Draws(replace(draws.runner.call, lists_sites=True))
            remedy = "Add dropout with insert={'a module': 0.1}, or raise a rate of 0 with rates={'*': 0.1}"
            if error := draws.runner.error_in_training:
                raise RuntimeError(f"cannot tell whether training turns on any dropout: the model then {error}")
            if not (sites := sites_of(draws)):
                raise RuntimeError(f"no dropout runs in this model on these inputs, even in train mode. {remedy}")
            states = "; ".join(f"{site.name}: {site.note}" for site in sites[:8]) + ("; ..." if sites[8:] else "")
            raise RuntimeError(f"no dropout changes the output, so every sample would be the same ({states}). {remedy}")
        return draws

    def _stages(self, draws: Draws, ranks: Ranks) -> Iterator[range]:
        """The samples to draw, cut where a tolerance is tested. Each test comes a quarter further on than the last."""
        if self._tolerance is None:
            yield ranks.share(self.samples)
            return
        if ranks.size > 1:
            raise ValueError("tolerance= cannot share one call's samples among ranks; predict_loader can share batches")
        done = 0
        while done < self.samples:
            yield range(done, done := min(self.samples, max(draws.samples_for_a_spread(), done + done // 4)))

    def _predict(self, draws: Draws, ranks: Ranks, keep_samples: bool = False) -> dict[str | None, Prediction]:
        heads, first = list(self._heads.values()), draws.first
        for head, output in zip(heads, first.outputs, strict=True):
            _check_classes_are_known(head, output, draws.runner.call)
        checks = [
            ValueCheck(h, x.shape, m in _LINEAR_LAYERS)
            for h, x, m in zip(heads, first.outputs, first.makers, strict=True)
        ]
        totals = [Statistics(head, x) for head, x in zip(heads, first.outputs, strict=True)]

        def summed_chunks() -> Iterator[Chunk]:
            for stage in self._stages(draws, ranks):
                for chunk in draws.chunks(stage):
                    for total, check, x in zip(totals, checks, chunk.outputs, strict=True):
                        total.add(x)
                        check.add(x)
                    yield chunk
                if self._tolerance is not None and all(total.is_within(self._tolerance) for total in totals):
                    return

        if not (keep_samples or self._quantiles):
            deque(summed_chunks(), maxlen=0)
        elif ranks.size > 1:
            kept = _collect.collected(_collect.from_all_ranks(summed_chunks(), ranks.gathered), self.samples)
        else:
            kept = _collect.collected(summed_chunks(), self.samples)
        count = self.samples if ranks.size > 1 else totals[0].count
        results = {}
        for index, (name, head) in enumerate(self._heads.items()):
            checks[index].finish(ranks)
            results[name] = result = totals[index].result(count, ranks)
            if keep_samples or self._quantiles:
                results[name] = with_samples(result, kept[index][:count], head, self._quantiles, keep_samples)
        return results


def _check_classes_are_known(head: Head, output: Tensor, call: ModelCall) -> None:
    """One number for each example must not get a softmax across the examples."""
    if head.task == "classification" and head.class_dim is None and output.dim() == 1:
        inputs = tensors_among((call.args, call.kwargs))
        if not (
            len(inputs) == 1
            and inputs[0].is_floating_point()
            and inputs[0].dim() == 1
            and len(inputs[0]) != len(output)
        ):
            raise ValueError(
                f"the output has shape {tuple(output.shape)}. If that is one number for each example, pass "
                "task='multilabel' or task='regression'. If it is the classes of one example, pass class_dim=0"
            )


def mc_dropout_predict(
    model: nn.Module, x: Tensor, n_samples: int = 100, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Monte Carlo dropout in one call. ``options`` go to `MCPredictor`.

    Returns:
        The mean and the standard deviation of the softmax outputs, and that deviation averaged over the classes.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))
        >>> mean, std, uncertainty = dx.mc_dropout_predict(model, torch.randn(4, 8))
    """
    if isinstance(options.get("output"), Mapping):
        raise TypeError("mc_dropout_predict summarises one output; MCPredictor takes a dict of them")
    predictor = MCPredictor(model, n_samples, **options)
    result = predictor(x)
    dim = predictor._heads[None].class_dim_in(result.std.shape)
    return result.mean, result.std, result.std.mean(-1 if dim is None else dim)
