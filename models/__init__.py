"""Ready-made networks for any method, pretrained backbones, and `convert` for a network that you have.

The builders return an ordinary Keras network, to wrap in a `BayesianModel`.
"""

from bayesian_layers.models.backbones.backbone import Backbone
from bayesian_layers.models.bert.checkpoint import BertConfig
from bayesian_layers.models.bert.network import bert, tokenizer_of
from bayesian_layers.models.bert.tokenizer import BertTokenizer
from bayesian_layers.models.convert.conversion import Conversion, convert
from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.networks.lenet import lenet
from bayesian_layers.models.networks.mlp import mlp
from bayesian_layers.models.networks.pretrained import pretrained
from bayesian_layers.models.networks.unet import unet
from bayesian_layers.models.networks.wide_resnet import wide_resnet

__all__ = [
    "Backbone",
    "BertConfig",
    "BertTokenizer",
    "Conversion",
    "LayerFactory",
    "bert",
    "convert",
    "layer_factory",
    "lenet",
    "mlp",
    "pretrained",
    "tokenizer_of",
    "unet",
    "wide_resnet",
]
