"""Ready-made networks for any method, pretrained backbones, and `convert` for a network that you have.

The builders return an ordinary Keras network, to wrap in a `BayesianModel`.
"""

from bayesian_layers.models.backbone import Backbone
from bayesian_layers.models.bert import bert, tokenizer_of
from bayesian_layers.models.bert_checkpoint import BertConfig
from bayesian_layers.models.bert_tokenizer import BertTokenizer
from bayesian_layers.models.convert import Conversion, convert
from bayesian_layers.models.factory import LayerFactory, layer_factory
from bayesian_layers.models.lenet import lenet
from bayesian_layers.models.mlp import mlp
from bayesian_layers.models.pretrained import pretrained
from bayesian_layers.models.unet import unet
from bayesian_layers.models.wide_resnet import wide_resnet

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
