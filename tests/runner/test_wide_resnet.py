import keras

from bayesian_layers.models import wide_resnet
from bayesian_layers.models.networks.fused_norm import FusedBatchNormalization


def test_the_commands_wide_resnet_is_fused_and_has_the_stock_ones_weights(make_job):
    def norms(network):
        return {type(one) for one in network.layers if isinstance(one, keras.layers.BatchNormalization)}

    fused = make_job("deterministic", model="wrn-10-1").network()
    stock = wide_resnet((8, 8, 1), 3, depth=10, width=1)
    assert (norms(fused), norms(stock)) == ({FusedBatchNormalization}, {keras.layers.BatchNormalization})
    assert [(w.name, w.shape) for w in fused.variables] == [(w.name, w.shape) for w in stock.variables]
