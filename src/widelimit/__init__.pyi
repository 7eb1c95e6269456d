"""The public names. Type checkers read this list, and `__init__.py` loads each name from it on first use."""

from . import datasets as datasets, function_space as function_space, plot as plot
from ._util.errors import (
    AccuracyError as AccuracyError,
    ArchitectureError as ArchitectureError,
    FileFormatError as FileFormatError,
    MissingExtraError as MissingExtraError,
    ResourceError as ResourceError,
    SingularMatrixWarning as SingularMatrixWarning,
    WidelimitError as WidelimitError,
)
from ._util.ragged import Graph as Graph
from .analysis.attribution import attribute as attribute
from .analysis.chaos import critical_w_std as critical_w_std
from .analysis.depth import Propagation as Propagation, propagation as propagation
from .analysis.distillation.descent import distill as distill
from .analysis.dynamics import Dynamics as Dynamics, Prediction as Prediction
from .analysis.selection import select as select
from .analysis.spectra import Spectrum as Spectrum, spectrum as spectrum
from .auto.estimators import AutoClassifier as AutoClassifier, AutoRegressor as AutoRegressor
from .data.preprocessing import ZCA as ZCA, Standardize as Standardize
from .data.reading import read as read
from .data.sampling import subsample as subsample
from .empirical.kernel import EmpiricalKernel as EmpiricalKernel
from .empirical.linearized import linearize as linearize, taylor as taylor
from .empirical.products import ntk_product as ntk_product
from .empirical.reading.module import from_torch as from_torch
from .empirical.matrices import empirical_nngp as empirical_nngp, empirical_ntk as empirical_ntk
from .empirical.twin import to_torch as to_torch
from .estimators.kernel_models import KernelClassifier as KernelClassifier, KernelRegressor as KernelRegressor
from .kernels.composed import Composed as Composed
from .features.patch_features import PatchFeatures as PatchFeatures
from .features.gradients import GradientFeatures as GradientFeatures
from .features.pretrained import Pretrained as Pretrained
from .features.random_features import RandomFeatures as RandomFeatures
from .features.small_networks import SmallNetworks as SmallNetworks
from .kernels.classic import Linear as Linear, Rbf as Rbf
from .kernels.neural import Kernel as Kernel
from .matrices.base import Gram as Gram
from .networks.activations import (
    ABRelu as ABRelu,
    Abs as Abs,
    Activation as Activation,
    Cos as Cos,
    Elementwise as Elementwise,
    Erf as Erf,
    Gelu as Gelu,
    Identity as Identity,
    LeakyRelu as LeakyRelu,
    NormalizedRff as NormalizedRff,
    Relu as Relu,
    Rff as Rff,
    Sin as Sin,
    Tanh as Tanh,
)
from .networks.exponentials import Exp as Exp, Gabor as Gabor, Gaussian as Gaussian
from .networks.powers import (
    Hermite as Hermite,
    Monomial as Monomial,
    Polynomial as Polynomial,
    RectifiedMonomial as RectifiedMonomial,
    Sign as Sign,
)
from .networks.smooth import Elu as Elu, Sigmoid as Sigmoid, Silu as Silu, Softplus as Softplus
from .networks.containers import (
    Concat as Concat,
    Product as Product,
    Residual as Residual,
    Serial as Serial,
    Sum as Sum,
)
from .networks.convolutions import (
    Conv as Conv,
    ConvLocal as ConvLocal,
    ConvTranspose as ConvTranspose,
)
from .networks.layers import (
    Aggregate as Aggregate,
    Attention as Attention,
    Dense as Dense,
    Dropout as Dropout,
    Embedding as Embedding,
    LayerNorm as LayerNorm,
    Positions as Positions,
)
from .networks.pools import (
    AvgPool as AvgPool,
    Flatten as Flatten,
    GaussianPool as GaussianPool,
    GlobalAvgPool as GlobalAvgPool,
    GlobalSumPool as GlobalSumPool,
    Resize as Resize,
    Select as Select,
    SumPool as SumPool,
)
from .networks.presets import (
    convnet as convnet,
    gnn as gnn,
    mlp as mlp,
    myrtle as myrtle,
    pyramid as pyramid,
    transformer as transformer,
    wide_resnet as wide_resnet,
)
from .networks.serialization import from_json as from_json, to_json as to_json
from .planning.gram import gram as gram
from .saving import load as load, save as save
from .solvers.boosting import Boosting as Boosting
from .solvers.cholesky import Cholesky as Cholesky
from .solvers.conjugate_gradient import ConjugateGradient as ConjugateGradient
from .solvers.flow import GradientFlow as GradientFlow
from .solvers.interface import Solution as Solution, solve as solve

__version__: str
