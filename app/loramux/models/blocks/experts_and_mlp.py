"""Two ways to have a dense MLP, which every token passes through, beside the experts."""

from loramux.models.batch import Batch
from loramux.models.blocks.experts import MixtureOfExperts
from loramux.models.blocks.linear import Linear, sum_shards
from loramux.models.blocks.mlp import Mlp
from loramux.models.blocks.norm import Norm
from loramux.models.blocks.parts import Parts
from loramux.models.blocks.specs import ExpertsBesideMlpSpec, SharedExpertSpec
from loramux.models.spec import Site
from loramux_kernels.operands import Activations, Branch, Product, RmsNorm


class SharedExpert:
    is_divided = True

    def __init__(self, parts: Parts, layer: int, spec: SharedExpertSpec) -> None:
        self._kernels = parts.kernels
        self._experts = MixtureOfExperts(parts, layer, spec.experts)
        self._mlp = Mlp(parts, layer, spec.mlp)
        self._gate = Linear(parts, parts.layout.layers[layer]["shared_gate"])
        self.takes_fp8 = self._mlp.takes_fp8

    def __call__(self, x: Activations, batch: Batch) -> Product:
        finish = self._kernels.finish_product
        routed, shared = finish(self._experts(x, batch)), finish(self._mlp(x, batch))
        return Product(routed.addcmul_(shared, finish(self._gate(x, batch.adapters)).sigmoid_()))


class ExpertsBesideMlp:
    """It reads the residual stream as it is."""

    is_divided = False  # a norm needs the whole of each term
    takes_fp8 = False

    def __init__(self, parts: Parts, layer: int, spec: ExpertsBesideMlpSpec) -> None:
        model = parts.layout.spec
        self._kernels, self._parallel = parts.kernels, parts.layout.parallel
        self._experts = MixtureOfExperts(parts, layer, spec.experts)
        self._mlp = Mlp(parts, layer, spec.mlp)
        names = (*spec.MLP_NORMS, *spec.EXPERT_NORMS)
        self._norms = [Norm(parts, Site(name, layer)) for name in names]
        scale = parts.constant(Site("router_scale", layer)) * model.hidden_size**-0.5
        self._router_norm = RmsNorm(scale, model.norm_eps)

    def __call__(self, x: Activations, batch: Batch) -> Product:
        kernels = self._kernels
        before_mlp, after_mlp, before_experts, after_experts = (
            norm.for_rows(batch.adapters) for norm in self._norms
        )

        def normalized(norm: RmsNorm, with_fp8: bool = False) -> Activations:
            return kernels.add_rms_norm(x.values, None, norm, with_fp8)

        dense = self._mlp(normalized(before_mlp, self._mlp.takes_fp8), batch)
        dense = sum_shards(kernels, self._parallel, dense)
        routed = self._experts(normalized(before_experts), batch, normalized(self._router_norm))
        routed = sum_shards(kernels, self._parallel, routed)
        total = kernels.add_rms_norm(kernels.finish_product(dense), None, after_mlp, False).values
        kernels.add_rms_norm(total, Branch(routed, norm=after_experts), None, False)
        return Product(total)
