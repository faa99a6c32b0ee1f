"""Time DropBlock beside timm's and torchvision's, and concrete and whole-word dropout beside plain PyTorch.

Run ``python benchmarks/layers.py [--only CASE] [--device cuda] [--out FOLDER] [--quick]``.
"""

from collections.abc import Callable, Iterator
from functools import partial

import timm.layers
import torch
import torch.nn.functional as F
import torchvision.ops
from mc_cases import parser
from torch import Tensor, nn

import dropout_ext as dx
from dropout_ext.bench import Result, save_results, saved_bytes, table, time_interleaved

P = 0.1
TARGET = 3  # DropBlock's least speed-up over each peer

# A shape, a block size, a dtype and a memory format. The first two are where the paper puts DropBlock in ResNet-50.
MAPS = [
    ((16, 1024, 14, 14), 7, torch.float32, torch.contiguous_format),
    ((16, 2048, 7, 7), 7, torch.float32, torch.contiguous_format),
    ((8, 64, 56, 56), 5, torch.float32, torch.contiguous_format),
    ((5, 37, 33, 45), 3, torch.float32, torch.contiguous_format),
    ((16, 256, 14, 14), 7, torch.bfloat16, torch.contiguous_format),
    ((16, 256, 14, 14), 7, torch.float32, torch.channels_last),
    ((2, 16, 16, 16), 3, torch.float32, torch.contiguous_format),
]
ACTIVATIONS = [(32, 100), (128, 1024), (4096, 768)]
TABLES = [(33_278, 400, 80 * 70), (50_257, 768, 1024)]  # words, width and tokens in a batch

Layers = dict[str, Callable[[Tensor], Tensor]]
Case = tuple[dict[str, str], Layers, Tensor, list[Tensor]]  # labels, contenders, their input and their parameters


def labels(case: str, x: Tensor, detail: str = "") -> dict[str, str]:
    layout = "" if x.is_contiguous() else ", channels_last"
    dtype = str(x.dtype).removeprefix("torch.")
    return {"case": case, "input": f"{'x'.join(map(str, x.shape))} {dtype}{layout}{detail}"}


def drop_block(shared: bool, quick: bool) -> Iterator[Case]:
    for shape, size, dtype, memory_format in MAPS[-1:] if quick else MAPS:
        x = torch.randn(shape, dtype=dtype).contiguous(memory_format=memory_format).requires_grad_()
        layers: Layers = {
            "ours": dx.DropBlock2d(P, size, shared_dims=(1,) if shared else ()),
            "timm": timm.layers.DropBlock2d(P, size, couple_channels=shared),
        }
        if not shared:
            layers["torchvision"] = torchvision.ops.DropBlock2d(P, size)
        yield labels("shared blocks" if shared else "blocks", x, f", block {size}"), layers, x, []


def concrete(quick: bool) -> Iterator[Case]:
    layer = dx.ConcreteDropout(P)

    def plain(x: Tensor) -> Tensor:
        mask = torch.sigmoid((layer.p_logit + torch.rand_like(x).logit_(1e-7)) / -layer.temperature)
        return x * mask / torch.sigmoid(-layer.p_logit)

    for shape in ACTIVATIONS[:1] if quick else ACTIVATIONS:
        x = torch.randn(shape, requires_grad=True)
        yield labels("concrete", x), {"ours": layer, "torch": plain}, x, [layer.p_logit]


def whole_words(quick: bool) -> Iterator[Case]:
    def masked_table(weight: Tensor, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, weight * F.dropout(weight.new_ones(len(weight), 1), P))

    def masked_rows(weight: Tensor, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, weight) * F.dropout(weight.new_ones(len(weight), 1), P)[tokens]

    for words, width, count in [(100, 8, 20)] if quick else TABLES:
        layer, tokens = (
            dx.weight_dropout(nn.Embedding(words, width), p=P, shared_dims=(1,)),
            torch.randint(words, (count,)),
        )
        layers = {
            "ours": layer,
            "torch, masked table": partial(masked_table, layer.weight),
            "torch, masked rows": partial(masked_rows, layer.weight),
        }
        yield labels("words", tokens, f", table {words}x{width}"), layers, tokens, [layer.weight]


CASES = {
    "blocks": partial(drop_block, False),
    "shared-blocks": partial(drop_block, True),
    "concrete": concrete,
    "words": whole_words,
}


def measure(case: Case, device: torch.device, seconds: float) -> Result:
    """Times the forward and the backward pass together."""
    names, layers, x, parameters = case
    leaves = [x, *parameters] if x.requires_grad else parameters
    grad_out = torch.ones_like(layers["ours"](x))
    steps = {name: lambda f=layer: torch.autograd.grad(f(x), leaves, grad_out) for name, layer in layers.items()}
    saved = [saved_bytes(partial(layer, x)) for layer in layers.values()]
    figures = {"saved bytes": saved[0], "least that a peer saves": min(saved[1:])}
    return Result(names, time_interleaved(steps, device, seconds), figures)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = options.parse_args()

    device, everything = torch.empty(0, device=args.device).device, []
    for name in args.only:
        with device:
            cases = list(CASES[name](args.quick))
        results = [measure(case, device, 0.005 if args.quick else 0.3) for case in cases]
        print(table(results), end="\n\n")
        if name.endswith("blocks"):
            speedups = [min(result.speedup(peer) for peer in list(result.timings)[1:]) for result in results]
            print(f"{name}: {sum(s >= TARGET for s in speedups)} of {len(speedups)} meet the target of {TARGET}x\n")
        everything += results
    if args.out:
        save_results(args.out / f"layers-{device.type}.json", everything, device)


if __name__ == "__main__":
    main()
