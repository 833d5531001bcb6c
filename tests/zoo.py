"""Small models, one for each pattern found in public fault-diagnosis code. All have 4 classes and windows of 256."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

from edgediag.importers.adapter import Adapter, adapt_model
from edgediag.importers.checkpoint import copy_for_inference
from edgediag.importers.teacher import Preprocessor, Teacher
from edgediag.spec.model import ModelSpec, Sensor

WINDOW, CLASSES = 256, 4


def make_conv_block(in_channels, out_channels, kernel=3, stride=1, **options):
    conv = nn.Conv1d(in_channels, out_channels, kernel, stride, kernel // 2, **options)
    return nn.Sequential(conv, nn.BatchNorm1d(out_channels), nn.ReLU(inplace=True))


def make_head(width):
    return nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, CLASSES))


class Net(nn.Module):
    """A module whose forward is `function(self, *inputs)`, with `members` as its attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, submodule in members.items():
            setattr(self, name, submodule)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def make_stem_and_head_model(run_middle, width=12, head_width=None, **members):
    """Return a model of a stem, then `middle(self, features)`, then a head."""
    members |= {"stem": make_conv_block(1, width, 9, 2), "head": make_head(head_width or width)}
    return Net(lambda self, x: self.head(run_middle(self, self.stem(x))), **members)


def make_parameter(*shape):
    return nn.Parameter(torch.randn(*shape) / 3)


@dataclass(frozen=True)
class ZooEntry:
    build: object
    convolutional: bool = True  # if True, nearly all MACs must be prunable
    channels: dict = field(default_factory=lambda: {"vibration": 1})
    normalize: str = "zscore"


ZOO = {}
TWO_SENSORS = {"vibration": 1, "acoustic": 1}


def register_model(**options):
    """Return a decorator that registers a builder in `ZOO`, under its name without the prefix `build_`."""

    def register(build):
        ZOO[build.__name__.removeprefix("build_")] = ZooEntry(build, **options)
        return build

    return register


@register_model()
def build_plain():
    pooled = [
        make_conv_block(1, 8, 16, 2),
        nn.MaxPool1d(2),
        make_conv_block(8, 12),
        nn.AvgPool1d(3, 2, 1, ceil_mode=True),
    ]
    return nn.Sequential(
        *pooled, nn.Flatten(), nn.Linear(12 * 33, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4)
    )


@register_model(normalize="logmel:n_fft=32,hop=8,mels=8")
def build_image():
    first = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 12, 3, padding="same"), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d((1, 2))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(24, 4))


@register_model()
def build_folded_into_a_square():
    convs = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.AvgPool2d(2), nn.Conv2d(8, 8, (3, 2), padding="same"))
    return Net(lambda self, x: self.fc(self.convs(x.view(-1, 1, 16, 16)).amax((2, 3))), convs=convs, fc=nn.Linear(8, 4))


@register_model()
def build_functional():
    def forward(self, x):
        x = F.relu_(F.conv1d(x, self.w1, stride=4))
        x = F.batch_norm(x, self.norm.running_mean, self.norm.running_var, self.norm.weight, self.norm.bias)
        x = F.max_pool1d(torch.sigmoid(F.conv1d(x, self.w2, self.b2)), 2).mul_(2).max(-1)[0]
        return torch.addmm(self.b4, torch.tanh(x @ self.w3), self.w4)

    weights = {"w1": (8, 1, 8), "w2": (10, 8, 3), "b2": (10,), "w3": (10, 6), "w4": (6, 4), "b4": (4,)}
    return Net(forward, norm=nn.BatchNorm1d(8), **{name: make_parameter(*shape) for name, shape in weights.items()})


@register_model()
def build_residual_with_squeeze_excite():
    def run_middle(self, x):
        y = self.body(x)
        y = y * torch.sigmoid(self.excite(F.relu(self.squeeze(y.mean(-1))))).unsqueeze(-1).expand_as(y)
        y += x
        return self.down(F.relu(y)) + self.skip(y)

    members = {
        "body": make_conv_block(12, 12),
        "down": make_conv_block(12, 16, stride=2),
        "skip": nn.Conv1d(12, 16, 1, 2),
    }
    return make_stem_and_head_model(
        run_middle, head_width=16, squeeze=nn.Linear(12, 5), excite=nn.Linear(5, 12), **members
    )


@register_model()
def build_shrinkage():
    def run_middle(self, x):
        y = self.conv(x)
        level = F.adaptive_avg_pool1d(y.abs(), 1).flatten(1)
        excess = y.abs() - (level * self.scale(level)).unsqueeze(2)
        return x + torch.sign(y) * torch.max(excess - excess, excess)

    scale = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 12), nn.Sigmoid())
    return make_stem_and_head_model(run_middle, conv=nn.Conv1d(12, 12, 3, padding=1), scale=scale)


@register_model()
def build_product_of_convolutions():
    return make_stem_and_head_model(
        lambda self, x: self.a(x) * self.b(x) + self.c(x * x),
        head_width=8,
        **{name: nn.Conv1d(12, 8, 3) for name in "abc"},
    )


@register_model()
def build_dense():
    def run_middle(self, x):
        x = torch.cat([x, self.a(x)], 1)
        return self.b(F.relu(self.norm(torch.cat([x, self.c(x)], 1))))

    return make_stem_and_head_model(
        run_middle,
        head_width=8,
        a=make_conv_block(12, 6),
        c=make_conv_block(18, 5),
        norm=nn.BatchNorm1d(23),
        b=make_conv_block(23, 8),
    )


@register_model(channels=TWO_SENSORS)
def build_flattened_branches():
    def forward(self, vibration, acoustic):
        return self.fc(torch.cat([self.a(vibration).flatten(1), self.b(acoustic).transpose(1, 2).flatten(1)], 1))

    return Net(
        forward, a=make_conv_block(1, 6, 17, 16), b=make_conv_block(1, 10, 33, 32), fc=nn.Linear(6 * 16 + 10 * 8, 4)
    )


@register_model(channels={"vibration": 3, "acoustic": 1})
def build_stacked_then_split():
    def forward(self, x):
        return self.head(self.a(x[:, :3]) + self.b(x[:, 3, :].unsqueeze(1)))

    return Net(forward, a=make_conv_block(3, 8, 9, 4), b=make_conv_block(1, 8, 9, 4), head=make_head(8))


@register_model(channels=TWO_SENSORS)
def build_stacked():
    return nn.Sequential(make_conv_block(2, 8, 9, 4), make_conv_block(8, 8), make_head(8))


@register_model()
def build_literal_sizes():
    def forward(self, x):
        first, second = self.stem(x).split([4, 8], dim=1)
        return self.fc(torch.cat([self.a(first), self.b(second)], 1).reshape(-1, 10, 4, 8).mean(-1).view(-1, 40))

    return Net(
        forward,
        stem=make_conv_block(1, 12, 9, 8),
        a=make_conv_block(4, 5),
        b=make_conv_block(8, 5),
        fc=nn.Linear(40, 4),
    )


@register_model()
def build_gated_chunks():
    def run_middle(self, x):
        value, gate = self.a(x).chunk(2, dim=1)
        return F.glu(self.b(torch.tanh(value) * torch.sigmoid(gate)), 1)

    return make_stem_and_head_model(run_middle, head_width=6, a=nn.Conv1d(12, 16, 3), b=nn.Conv1d(8, 12, 3))


@register_model()
def build_depthwise_and_grouped():
    depthwise = make_conv_block(8, 16, groups=8), nn.Conv1d(16, 12, 1), nn.Hardswish()
    return nn.Sequential(
        make_conv_block(1, 8, 9, 2), *depthwise, make_conv_block(12, 12, groups=3), nn.PReLU(12), make_head(12)
    )


@register_model()
def build_one_output_channel():
    return make_stem_and_head_model(
        lambda self, x: self.after(x * self.attend(x).softmax(-1) * 50),
        attend=nn.Conv1d(12, 1, 1),
        after=make_conv_block(12, 12),
    )


@register_model()
def build_group_and_instance_norm():
    first = nn.Conv1d(1, 12, 9, 2), nn.GroupNorm(4, 12), nn.SiLU()
    return nn.Sequential(*first, nn.Conv1d(12, 8, 3), nn.InstanceNorm1d(8, affine=True), nn.ELU(), make_head(8))


@register_model()
def build_hidden_as_wide_as_the_classes():
    return nn.Sequential(make_conv_block(1, 8, 9, 2), make_head(8), nn.Tanh(), nn.Linear(4, 4))


@register_model()
def build_causal_with_weight_norm():
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(12, 12, 3, padding=4, dilation=2))
    padded = nn.Conv1d(12, 12, 3, padding=1, padding_mode="reflect")
    return make_stem_and_head_model(
        lambda self, x: self.padded(x + self.conv(x)[:, :, :-4].contiguous()), conv=conv, padded=padded
    )


@register_model()
def build_convolutional_classifier():
    return nn.Sequential(
        make_conv_block(1, 8, 9, 2), make_conv_block(8, 8), nn.Conv1d(8, 4, 1), nn.AdaptiveAvgPool1d(1)
    )


@register_model(convolutional=False)
def build_lstm():
    def forward(self, x):
        return self.fc(self.lstm(self.convs(x).permute(0, 2, 1))[0][:, -1])

    recurrent = nn.LSTM(10, 6, 2, batch_first=True, bidirectional=True, dropout=0.2)
    return Net(
        forward,
        convs=nn.Sequential(make_conv_block(1, 8, 9, 8), make_conv_block(8, 10, 3, 2)),
        lstm=recurrent,
        fc=nn.Linear(12, 4),
    )


@register_model(convolutional=False)
def build_gru():
    def forward(self, x):
        state = torch.zeros(1, x.size(0), 6, device=x.device)
        return self.fc(self.gru(self.convs(x).permute(2, 0, 1), state)[1][-1])

    return Net(forward, convs=make_conv_block(1, 8, 17, 16), gru=nn.GRU(8, 6), fc=nn.Linear(6, 4))


@register_model(convolutional=False)
def build_transformer():
    def forward(self, x):
        return self.fc(self.encoder(self.convs(x).transpose(1, 2) + self.position).mean(1))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 24, batch_first=True), 1)
    convs = nn.Sequential(make_conv_block(1, 12, 9, 2), make_conv_block(12, 8, 3, 2))
    return Net(forward, convs=convs, position=make_parameter(1, 64, 8), encoder=encoder, fc=nn.Linear(8, 4))


@register_model(convolutional=False)
def build_attention_with_a_class_token():
    def forward(self, x):
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.convs(x).transpose(1, 2)], 1)
        return self.fc(self.attention(tokens, tokens, tokens)[0][:, 0])

    convs, attention = (
        nn.Sequential(make_conv_block(1, 6, 9, 8), make_conv_block(6, 8)),
        nn.MultiheadAttention(8, 2, batch_first=True),
    )
    return Net(forward, convs=convs, token=make_parameter(1, 1, 8), attention=attention, fc=nn.Linear(8, 4))


@register_model(convolutional=False)
def build_layer_norm_across_channels():
    def run_middle(self, x):
        return self.after(self.norm(self.before(x).transpose(1, 2)).transpose(1, 2))

    return make_stem_and_head_model(
        run_middle, before=make_conv_block(12, 8), norm=nn.LayerNorm(8), after=make_conv_block(8, 12)
    )


@register_model(convolutional=False)
def build_mean_across_channels():
    def run_middle(self, x):
        x = self.before(x)
        return self.after(
            x * self.spatial(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()
        )

    return make_stem_and_head_model(
        run_middle, before=make_conv_block(12, 8), spatial=nn.Conv1d(2, 1, 7, padding=3), after=make_conv_block(8, 12)
    )


@register_model(convolutional=False)
def build_channel_shuffle():
    def run_middle(self, x):
        return self.after(self.before(x).view(-1, 2, 4, 128).transpose(1, 2).reshape(-1, 8, 128).flip(1).cumsum(1))

    return make_stem_and_head_model(run_middle, before=make_conv_block(12, 8), after=make_conv_block(8, 12))


def make_model_with_output(make_output):
    def forward(self, x):
        features = self.stem(x).mean(-1)
        return make_output(self.fc(features), features)

    return Net(forward, stem=make_conv_block(1, 8, 9, 2), fc=nn.Linear(8, 4))


ZOO["tuple_output"] = ZooEntry(lambda: make_model_with_output(lambda logits, features: (features, logits)))
ZOO["dict_output"] = ZooEntry(
    lambda: make_model_with_output(lambda logits, features: {"aux": -logits, "logits": logits, "loss": None})
)
ZOO["softmax_output"] = ZooEntry(lambda: make_model_with_output(lambda logits, _: logits.softmax(1)))
ZOO["voting_output"] = ZooEntry(
    lambda: make_model_with_output(lambda logits, _: (logits.softmax(1) + (2 * logits).softmax(1)) / 2)
)
ZOO["squeezed_softmax_output"] = ZooEntry(
    lambda: make_model_with_output(lambda logits, _: logits[..., None].softmax(1).squeeze(-1))
)
ZOO["log_softmax_output"] = ZooEntry(lambda: make_model_with_output(lambda logits, _: F.log_softmax(logits, -1)))


@register_model()
def build_no_channel_axis_and_bare_squeeze():
    def forward(self, x):
        return self.fc(F.adaptive_max_pool1d(self.stem(x.unsqueeze(1)), 1).squeeze())

    return Net(forward, stem=make_conv_block(1, 8, 9, 2), fc=nn.Linear(8, 4))


@register_model()
def build_perceptron():
    return nn.Sequential(nn.Linear(WINDOW, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 4))


@register_model()
def build_adaptive_pools_that_do_not_divide():
    def forward(self, x):
        x = self.stem(x)
        return self.fc(torch.cat([F.adaptive_max_pool1d(x, 4), F.adaptive_avg_pool1d(x, 3)], 2).flatten(1))

    return Net(forward, stem=nn.Conv1d(1, 8, 8, 2), fc=nn.Linear(8 * 7, 4))


@register_model()
def build_fft_in_forward():
    return Net(
        lambda self, x: self.net(torch.fft.rfft(x)[..., 1:].abs().log1p()),
        net=nn.Sequential(make_conv_block(1, 8, 5), make_head(8)),
    )


@register_model()
def build_stft_in_forward():
    def forward(self, x):
        spectra = torch.stft(x[:, 0], 32, 16, window=torch.hann_window(32), return_complex=True)
        return self.net(spectra.real**2 + spectra.imag**2)

    return Net(forward, net=nn.Sequential(make_conv_block(17, 8), make_head(8)))


@register_model()
def build_computed_kernel():
    def forward(self, x):
        time = torch.linspace(-1, 1, 17, device=x.device)
        kernels = torch.cos(20 * self.frequency * time) * torch.exp(-((time / self.width) ** 2))
        return self.net(F.conv1d(x, kernels[:, None], stride=4))

    return Net(
        forward,
        frequency=make_parameter(8, 1),
        width=make_parameter(8, 1),
        net=nn.Sequential(make_conv_block(8, 8), make_head(8)),
    )


@register_model(normalize="none")
def build_statistics_in_forward():
    def forward(self, x):
        x = self.stem((x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-8))
        return self.fc(torch.cat([x.mean(-1), x.std(-1)], 1))

    return Net(forward, stem=make_conv_block(1, 8, 9, 2), fc=nn.Linear(16, 4))


@register_model(channels=TWO_SENSORS)
def build_shared_encoder_over_the_batch():
    def forward(self, vibration, acoustic):
        first, second = self.encoder(torch.cat([vibration, acoustic])).mean(-1).chunk(2)
        return self.fc(torch.cat([first, second], 1))

    return Net(forward, encoder=nn.Sequential(make_conv_block(1, 8, 9, 2), make_conv_block(8, 8)), fc=nn.Linear(16, 4))


@register_model(channels=TWO_SENSORS)
def build_unequal_branches_after_a_joint_norm():
    def forward(self, x):
        vibration, acoustic = self.norm(x).split(1, 1)
        return self.head(self.deep(vibration) + self.shallow(acoustic))

    deep = nn.Sequential(make_conv_block(1, 8, 9, 2), make_conv_block(8, 8))
    return Net(forward, norm=nn.BatchNorm1d(2), deep=deep, shallow=make_conv_block(1, 8, 9, 2), head=make_head(8))


@register_model(convolutional=False)
def build_careless():
    """Return a model whose forward hard-codes the GPU, and uses dropout that ignores eval mode."""

    def run_middle(self, x):
        padded = torch.zeros(len(x), 14, x.shape[2]).cuda()
        padded[:, :12] = F.dropout(self.before(x), 0.5)
        return self.after(padded.to("cuda:0"))

    return make_stem_and_head_model(run_middle, before=make_conv_block(12, 12), after=make_conv_block(14, 12))


@register_model()
def build_length_equal_to_a_tracing_batch():
    return nn.Sequential(nn.Conv1d(1, 6, WINDOW - 210), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 211, 4))


def randomize_norms(module):
    """Randomize each norm's statistics and affine parameters, since the defaults would hide a wrong channel index."""
    for submodule in module.modules():
        if isinstance(submodule, nn.BatchNorm1d | nn.BatchNorm2d):
            submodule.running_mean.normal_(0, 0.3)
            submodule.running_var.uniform_(0.5, 1.5)
        if "Norm" in type(submodule).__name__ and isinstance(getattr(submodule, "bias", None), torch.Tensor):
            submodule.weight.data.uniform_(0.5, 1.5)
            submodule.bias.data.normal_(0, 0.3)
        if isinstance(submodule, nn.PReLU):
            submodule.weight.data.uniform_(0, 0.5)
    return module.eval()


def make_spec(channels, window, rate, normalize):
    sensors = tuple(Sensor(name, (), count) for name, count in channels.items())
    return ModelSpec(classes=(), sensors=sensors, window=window, sample_rate=rate, normalize=normalize)


def capture_teacher(
    module, channels=None, normalize="zscore", custom_preprocessing=None
) -> tuple[Teacher, Adapter, Preprocessor, torch.Tensor]:
    """Return the Teacher, Adapter and Preprocessor of `module`, and six random windows."""
    preprocessor = Preprocessor(
        make_spec(channels or {"vibration": 1}, WINDOW, 8000.0, normalize), custom_preprocessing
    )
    windows = torch.randn(6, preprocessor.spec.total_channels, WINDOW, generator=torch.Generator().manual_seed(1))
    adapter = adapt_model(copy_for_inference(module), preprocessor(windows), None, CLASSES)
    return Teacher(adapter, preprocessor, windows), adapter, preprocessor, windows
