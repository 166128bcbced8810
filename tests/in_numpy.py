"""The papers' equations in NumPy, from a head's state dict alone."""

import numpy as np

from detcap.modeling.decoders.updown import PLACE_SCALE


class InNumPy:
    def __init__(self, head):
        self.w = {key: value.double().numpy() for key, value in head.state_dict().items()}

    def linear(self, name, *inputs):
        product = np.concatenate(inputs, -1) @ self.w[f"{name}.weight"].T
        return product + self.w.get(f"{name}.bias", 0)

    def project(self, name, *inputs):
        return np.maximum(self.linear(f"{name}.0", *inputs), 0)

    def lstm(self, name, x, h, c):
        w_x, w_h, b_x, b_h = (
            self.w[f"{name}.{key}"] for key in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        i, f, g, o = np.split(w_x @ x + w_h @ h + b_x + b_h, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    def attend(self, name, query, keys):
        hidden = np.tanh(keys + self.linear(f"{name}.query", query))
        return softmax(self.linear(f"{name}.score", hidden)[:, 0])


class UpDownInNumPy:
    """The two LSTMs of one decoder, reading one sentence about the first image of `regions`."""

    def __init__(self, net, name, regions, *labels):
        self.net, self.name = net, name
        features, boxes, scores = (x[0, regions.mask[0]].numpy() for x in regions[:3])
        cells = regions.grid[0].numpy()
        place = net.project(f"{name}.location", (np.c_[boxes, scores] - 0.5) * PLACE_SCALE)
        self.regions = net.project(f"{name}.region", normalised(features), place, *labels)
        self.keys = net.linear(f"{name}.region_key", self.regions)
        self.grid = net.project(f"{name}.grid", normalised(cells))
        self.summary = net.project(f"{name}.summary", normalised(cells.mean(0)))
        self.query = self.query_cell = self.output = self.cell = np.zeros_like(self.summary)

    def read(self, token, hint=0):
        """Gives the probabilities of the next word."""
        net, name = self.net, self.name
        embedded = np.maximum(net.w[f"{name}.embedding.weight"][token], 0) + hint
        x = np.r_[self.output, self.summary, embedded]
        query, cell = net.lstm(f"{name}.attention_lstm", x, self.query, self.query_cell)
        self.query, self.query_cell = query, cell
        grid_keys = net.linear(f"{name}.grid_key", self.grid)
        context = net.attend(f"{name}.region_attention", query, self.keys) @ self.regions
        context += net.attend(f"{name}.grid_attention", query, grid_keys) @ self.grid
        self.input = np.r_[context, query]
        state = self.output, self.cell
        self.output, self.cell = net.lstm(f"{name}.language_lstm", self.input, *state)
        return softmax(net.linear(f"{name}.words", self.output))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def normalised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
