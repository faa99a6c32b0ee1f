"""The public face of Monte Carlo dropout."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice, starmap
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .._core.checks import check_count
from .._core.keys import make_key, ready_key, signed
from .._watch import Choice, ModelCall, Stream, tensors_among, unwrapped
from . import _collect, _loader, _options
from ._draws import Chunk, Draws, Options
from ._explanation import Explanation, batching_of, sites_of, why_not_random
from ._export.module import ExportedPredictor
from ._outputs import Selector, selected, to_summarise
from ._prediction import Prediction
from ._prepared import Prepared
from ._ranks import ALONE, Ranks, fingerprint
from ._statistics import Head, Statistics, ValueCheck, with_samples

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SAMPLES_TO_EXPLAIN, _ON_CPU = 16, torch.empty(0, device="cpu")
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
        batch_dim: Says that the inputs and outputs have their examples along this dimension, and that no example
            affects another. A model that would run once a sample then runs on one larger batch.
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

    # A predictor that an earlier release has pickled lacks these.
    _batch_dim: int | None = None
    _prepared: Prepared | None = None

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
        batch_dim: int | None = None,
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
        if batch_dim is not None:
            check_count("batch_dim", batch_dim, 0)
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
        self._consistent, self._method, self._batch_dim = consistent, method, batch_dim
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
        results = self._predict(self._draws(args, kwargs, self._stream(), self._ranks), self._ranks)
        return results.get(None, results)

    def prepare(self) -> Self:
        """A predictor with the same samples that watches the model once for each shape of input, not in every call.

        It is for a model that has stopped changing. It notices a module, parameter or buffer that is replaced or
        written, unless that is done through ``.data``. After any other change, call `prepare` again.

        Example:
            >>> fast = dx.MCPredictor(torch.nn.Dropout(), task="regression").prepare()
            >>> results = [fast(row) for row in torch.randn(5, 8)]
        """
        prepared = copy.copy(self)
        prepared._prepared = Prepared()
        return prepared

    def sample(self, /, *args: Any, **kwargs: Any) -> Any:
        """The raw draws: the model's output, or what ``output`` picks, with a leading dimension of samples.

        A tensor whose shape differs between samples, and a Python value that does, becomes a list with an entry for
        each sample. Objects other than tensors, arrays, numbers, strings and containers of those become None.
        """
        ranks = self._ranks
        chunks: Iterable[Chunk] = self._raw_chunks(args, kwargs)
        return _collect.collected(
            _collect.from_all_ranks(chunks, ranks.gathered) if ranks.size > 1 else chunks, self.samples
        )

    def chunks(self, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """The draws of `sample`, a chunk at a time, for statistics of your own. In a group, a rank gets its share."""
        return map(_collect.as_output, self._raw_chunks(args, kwargs))

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Each site with its rate and state, and how a call with these inputs is batched. It draws a few samples."""
        call = self._call(args, kwargs, self._fixed_stream(), is_raw=True)
        call.lists_sites = True
        draws = Prepared().draws(call, self._sampling, "") if self._prepared else Draws(call, self._sampling)
        deque(draws.chunks(range(_SAMPLES_TO_EXPLAIN if draws.is_random() else 0)), maxlen=0)
        is_looped = draws.why_not_replayed and not draws.may_be_one_batch
        return Explanation(sites_of(draws), None if is_looped else draws.chunk_size, batching_of(draws))

    def export(self, /, *example_args: Any, dynamic_shapes: Any = None, **example_kwargs: Any) -> ExportedPredictor:
        """A plain module that gives this predictor's result, with none of the model's Python in it.

        It shares the model's parameters, and works under ``torch.compile``, ``torch.export``, autograd and pickle.
        With a seed it is a fixed function, and without one it draws fresh masks and also exports to ONNX. It runs all
        samples at once, or ``chunk_size`` of them if that was given. A model that cannot be replayed is refused.

        Args:
            dynamic_shapes: The sizes that may differ from the examples', as ``torch.export.export`` takes them. By
                default only the batch size may.

        Example:
            >>> free = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}]
            >>> served = dx.MCPredictor(nn.Dropout(), task="regression").export(torch.ones(2, 5), dynamic_shapes=free)
            >>> served(torch.ones(3, 9)).std.shape
            torch.Size([3, 9])
        """
        from ._export.build import example_for, exported  # imports PyTorch's tracer

        if self._tolerance is not None:
            raise ValueError("an exported module draws a fixed number of samples, so it cannot go with tolerance=")
        call = self._call(example_args, example_kwargs, self._fixed_stream(), is_raw=False)
        call, free = example_for(call, dynamic_shapes, self._batch_dim or 0)
        batch_dim = self._batch_dim if self._consistent else None  # here it only says where the examples are
        draws = _checked(Draws(call, self._sampling._replace(batch_dim=batch_dim)))
        self._predict(draws, ALONE)  # for its checks of the output, which the module cannot make
        return exported(draws, free, self._heads, self._quantiles, self.seed is not None, dynamic_shapes is not None)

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
        ranks, own, digests = self._ranks, {}, []
        dealers, helpers = (ranks, ALONE) if split == "batches" else (ALONE, ranks)
        predict = self._for_batches(keep_samples, helpers)
        for index, batch in enumerate(_loader.with_progress(loader, progress and ranks.rank == 0)):
            chosen = inputs(batch)
            if dealers.size > 1:
                digests.append(fingerprint(chosen))
            if index % dealers.size == dealers.rank:
                own[index] = self._parts(*predict(index, chosen))
        dealers.check_same(digests, "batches, in the same order")
        parts = {index: part for share in dealers.gathered(own) for index, part in share.items()}
        if not parts:
            raise ValueError("the loader has no batches")
        results = {name: _loader.joined([parts[index][name] for index in sorted(parts)]) for name in self._heads}
        return results.get(None, results)

    def iterate(
        self,
        loader: Iterable,
        start: int = 0,
        *,
        inputs: Callable[[Any], Any] = _loader.model_inputs,
        keep_samples: bool = False,
        progress: bool = False,
    ) -> Iterator[Any]:
        """The results of `predict_loader`, one for each batch, on the CPU. It holds none of the earlier ones.

        Args:
            start: The number of the first batch to predict. Earlier ones are read and passed over. With a seed, each
                batch gets the result that it has in a run from the beginning.

        In a group, the ranks split the samples of each batch.

        Example:
            >>> mc = dx.MCPredictor(torch.nn.Dropout(), task="regression", seed=0).prepare()
            >>> highest = max(result.std.max() for result in mc.iterate(torch.randn(100, 8).split(32)))
        """
        check_count("start", start, 0)
        predict = self._for_batches(keep_samples, self._ranks)

        def result_of(index: int, batch: Any) -> Any:
            results = {name: result.to("cpu") for name, result in predict(index, inputs(batch))[1].items()}
            return results.get(None, results)

        batches = enumerate(_loader.with_progress(loader, progress and self._ranks.rank == 0))
        return starmap(result_of, islice(batches, start, None))

    def _for_batches(self, keep_samples: bool, ranks: Ranks) -> Callable[[int, Any], tuple[Draws, dict]]:
        """A function of a batch's number and of its inputs."""
        if keep_samples and self._tolerance is not None:
            raise ValueError("keep_samples needs equally many samples of each batch, so it cannot go with tolerance=")
        stream, shapes = self._stream(), dict[tuple, torch.Size]()
        device = next(chain(self.model.parameters(), self.model.buffers()), torch.empty(0)).device

        def predict(index: int, inputs: Any) -> tuple[Draws, dict]:
            masks = stream if self._consistent else stream.folded(index)._replace(path=())
            draws = self._draws(*_loader.as_arguments(inputs, device), masks, ranks)
            for place, shape in draws.own_draws().items() if self._consistent else ():
                if shapes.setdefault(place, shape) != shape:
                    raise ValueError(
                        f"consistent=True cannot give all batches the same noise at {place[0]}, where the model "
                        f"draws {tuple(shapes[place])} numbers for one batch and {tuple(shape)} for another"
                    )
            return draws, self._predict(draws, ranks, keep_samples)

        return predict

    def _parts(self, draws: Draws, results: dict[str | None, Prediction]) -> dict[str | None, _loader.Part]:
        parts = {}
        for index, (name, head) in enumerate(self._heads.items()):
            class_dim, dim = head.class_dim_in(results[name].mean.shape), self._batch_dim
            dim = dim if dim is not None and draws.why_not_replayed else _loader.batch_dim_of(draws, index, class_dim)
            parts[name] = _loader.Part(results[name].to("cpu"), dim, class_dim)
        return parts

    def _fixed_stream(self) -> Stream:
        return Stream(signed(int(self.seed or 0)), 0)

    def _stream(self) -> Stream:
        stream = Stream(*ready_key(_ON_CPU, None, False)) if self.seed is None else self._fixed_stream()
        return self._ranks.gathered(stream)[0]

    @property
    def _sampling(self) -> Options:
        return Options(self.samples, self.chunk_size, self._consistent, self._batch_dim)

    def _call(self, args: tuple, kwargs: dict[str, Any], stream: Stream, is_raw: bool) -> ModelCall:
        select = partial(selected if is_raw else to_summarise, selector=self._output)
        return ModelCall(unwrapped(self.model), args, kwargs, self._choice, stream, self._method, select)

    def _draws(self, args: tuple, kwargs: dict[str, Any], stream: Stream, ranks: Ranks, is_raw: bool = False) -> Draws:
        check_count("samples", self.samples, max(2, ranks.size))
        if ranks.size > 1:
            ranks.check_same((self.samples, fingerprint((args, kwargs))), "inputs and number of samples")
        call, prepared = self._call(args, kwargs, stream, is_raw), self._prepared
        return _checked(prepared.draws(call, self._sampling, str(is_raw)) if prepared else Draws(call, self._sampling))

    def _raw_chunks(self, args: tuple, kwargs: dict[str, Any]) -> Iterator[Chunk]:
        draws = self._draws(args, kwargs, self._stream(), self._ranks, is_raw=True)
        return draws.chunks(self._ranks.share(self.samples))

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
        heads, totals, checks = self._heads.values(), list[Statistics](), dict[int, ValueCheck]()

        def begin(outputs: list[Tensor]) -> None:
            for index, (head, x, maker) in enumerate(zip(heads, outputs, draws.first.makers, strict=True)):
                _check_classes_are_known(head, x.shape[1:], draws.call)
                totals.append(Statistics(head, x))
                if head.probabilities or index not in draws.has_logits:
                    checks[index] = ValueCheck(head, x.shape[1:], maker in _LINEAR_LAYERS)

        def summed_chunks() -> Iterator[Chunk]:
            for stage in self._stages(draws, ranks):
                for chunk in draws.chunks(stage):
                    if not totals:
                        begin(chunk.outputs)
                    for total, x in zip(totals, chunk.outputs, strict=True):
                        total.add(x)
                    for index, check in checks.items():
                        check.add(chunk.outputs[index])
                    yield chunk
                if self._tolerance is not None and all(total.is_within(self._tolerance) for total in totals):
                    return

        if not (keep_samples or self._quantiles):
            deque(summed_chunks(), maxlen=0)
        elif ranks.size > 1:
            kept = _collect.collected(_collect.from_all_ranks(summed_chunks(), ranks.gathered), self.samples)
        else:
            kept = _collect.collected(summed_chunks(), self.samples)
        for index, check in checks.items():
            check.finish(ranks)
            if ranks.size == 1:  # ranks have to make the same collective calls, whatever each has kept
                draws.has_logits.add(index)
        count, results = self.samples if ranks.size > 1 else totals[0].count, {}
        for index, (name, head) in enumerate(self._heads.items()):
            results[name] = result = totals[index].result(count, ranks)
            if keep_samples or self._quantiles:
                results[name] = with_samples(result, kept[index][:count], head, self._quantiles, keep_samples)
        return results


def _checked(draws: Draws) -> Draws:
    if not (draws.first.makers or draws.why_not_replayed):
        raise ValueError("the model's output has no tensor in a tuple, list or dict: pick one with output=")
    if not draws.is_random():
        raise RuntimeError(why_not_random(Draws(replace(draws.call, lists_sites=True), Options(2))))
    return draws


def _check_classes_are_known(head: Head, shape: torch.Size, call: ModelCall) -> None:
    """One number for each example must not get a softmax across the examples."""
    if head.task == "classification" and head.class_dim is None and len(shape) == 1:
        x, *others = tensors_among((call.args, call.kwargs)) or [torch.empty(())]
        if others or not x.is_floating_point() or x.dim() != 1 or x.shape == shape:
            raise ValueError(
                f"the output has shape {tuple(shape)}. If that is one number for each example, pass "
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
