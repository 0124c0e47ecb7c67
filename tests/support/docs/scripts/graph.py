"""The training of port.py in graph mode."""

import mindspore as ms
from port import data, net, nn, optimizer

ms.set_context(mode=ms.GRAPH_MODE)
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
for batch in data[:2]:
    step(*batch)
