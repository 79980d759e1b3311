"""Convolutional architectures that transformers lacks, implemented from their papers for make_models.py."""

import torch
from torch import nn
from torch.nn import functional


def build_conv_block(channels, filters, window=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(channels, filters, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), activation())


def build_classifier(channels, *hidden):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *hidden, nn.Linear(channels, 1000))


class FunctionalModule(nn.Module):
    """A module whose forward pass is `function(x, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def build_residual(*body):
    return FunctionalModule(lambda x, f: x + f(x), nn.Sequential(*body))


def build_concat_skip(*body):
    """Concatenates the input and the output of `body` along the channels."""
    return FunctionalModule(lambda x, f: torch.cat([x, f(x)], 1), nn.Sequential(*body))


def build_unet(mode, widths=(32, 64, 128, 256)):
    def build_double_conv(channels, filters):
        return nn.Sequential(build_conv_block(channels, filters, 3), build_conv_block(filters, filters, 3))

    def build_level(channels, width, *deeper):
        if not deeper:
            return build_double_conv(channels, width)
        inner = build_concat_skip(nn.MaxPool2d(2), build_level(width, *deeper), nn.Upsample(scale_factor=2, mode=mode))
        return nn.Sequential(build_double_conv(channels, width), inner, build_double_conv(width + deeper[0], width))

    return nn.Sequential(build_level(3, *widths), nn.Conv2d(widths[0], 2, 1))


def build_mobilenet_v3():
    relu, swish = nn.ReLU, nn.Hardswish
    table = [  # window, hidden, filters, whether it is gated, activation, stride
        (3, 16, 16, 0, relu, 1), (3, 64, 24, 0, relu, 2), (3, 72, 24, 0, relu, 1), (5, 72, 40, 1, relu, 2),
        *[(5, 120, 40, 1, relu, 1)] * 2, (3, 240, 80, 0, swish, 2), (3, 200, 80, 0, swish, 1),
        *[(3, 184, 80, 0, swish, 1)] * 2, (3, 480, 112, 1, swish, 1), (3, 672, 112, 1, swish, 1),
        (5, 672, 160, 1, swish, 2), *[(5, 960, 160, 1, swish, 1)] * 2,
    ]  # fmt: skip
    blocks, channels = [build_conv_block(3, 16, 3, 2, activation=swish)], 16
    for window, hidden, filters, gated, activation, stride in table:
        body = [build_conv_block(channels, hidden, activation=activation)] if hidden != channels else []
        body.append(build_conv_block(hidden, hidden, window, stride, hidden, activation))
        if gated:
            squeezed = (hidden // 4 + 7) // 8 * 8
            gate = [nn.Conv2d(hidden, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, hidden, 1), nn.Hardsigmoid()]
            body.append(FunctionalModule(lambda x, f: x * f(x), nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate)))
        body.append(build_conv_block(hidden, filters, activation=nn.Identity))
        blocks.append(build_residual(*body) if stride == 1 and channels == filters else nn.Sequential(*body))
        channels = filters
    return nn.Sequential(
        *blocks, build_conv_block(160, 960, activation=swish), build_classifier(1280, nn.Linear(960, 1280), swish())
    )


def build_densenet(depths=(6, 12, 24, 16), growth=32):
    def build_preactivation_conv(channels, filters, window):
        convolution = nn.Conv2d(channels, filters, window, padding=window // 2, bias=False)
        return nn.BatchNorm2d(channels), nn.ReLU(), convolution

    blocks, channels = [build_conv_block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        if stage:
            blocks += [*build_preactivation_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(depth):
            blocks.append(
                build_concat_skip(
                    *build_preactivation_conv(channels, 4 * growth, 1), *build_preactivation_conv(4 * growth, growth, 3)
                )
            )
            channels += growth
    return nn.Sequential(*blocks, nn.BatchNorm2d(channels), nn.ReLU(), build_classifier(channels))


def build_shufflenet():
    def concat_and_shuffle(*halves):
        x = torch.cat(halves, 1)
        batch, channels, height, width = x.shape
        return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)

    def build_separable_conv(channels, filters, stride):
        return nn.Sequential(
            build_conv_block(channels, channels, 3, stride, channels, nn.Identity), build_conv_block(channels, filters)
        )

    def build_branch(channels, half, stride):
        return nn.Sequential(build_conv_block(channels, half), build_separable_conv(half, half, stride))

    def run_split_block(x, f):
        identity, branch_input = x.chunk(2, 1)
        return concat_and_shuffle(identity, f(branch_input))

    blocks, channels = [build_conv_block(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for half, depth in (58, 3), (116, 7), (232, 3):
        blocks.append(
            FunctionalModule(
                lambda x, f, g: concat_and_shuffle(f(x), g(x)),
                build_separable_conv(channels, half, 2),
                build_branch(channels, half, 2),
            )
        )
        blocks += [FunctionalModule(run_split_block, build_branch(half, half, 1)) for _ in range(depth)]
        channels = 2 * half
    return nn.Sequential(*blocks, build_conv_block(channels, 1024), build_classifier(1024))


def build_yolo(classes=80):
    """YOLOv8n: C2f blocks, a top-down and bottom-up feature pyramid, and one head per scale."""

    def build_unit(*sizes):
        return build_conv_block(*sizes, activation=nn.SiLU)

    def run_c2f(x, first, last, *steps):
        parts = list(first(x).chunk(2, 1))
        for step in steps:
            parts.append(step(parts[-1]))
        return last(torch.cat(parts, 1))

    def build_block(channels, filters, depth=1, wrap=nn.Sequential):
        half = filters // 2
        steps = [wrap(build_unit(half, half, 3), build_unit(half, half, 3)) for _ in range(depth)]
        return FunctionalModule(run_c2f, build_unit(channels, filters), build_unit((2 + depth) * half, filters), *steps)

    def build_stage(channels, depth):
        return nn.Sequential(
            build_unit(channels, 2 * channels, 3, 2), build_block(2 * channels, 2 * channels, depth, build_residual)
        )

    def run_sppf(x, first, last):
        parts = [first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return last(torch.cat(parts, 1))

    def build_head(channels):
        branches = [
            nn.Sequential(build_unit(channels, n, 3), build_unit(n, n, 3), nn.Conv2d(n, n, 1)) for n in (64, classes)
        ]
        return FunctionalModule(
            lambda x, boxes, scores: torch.cat([boxes(x), scores(x).sigmoid()], 1).flatten(2), *branches
        )

    def run_detector(x, fine, middle, coarse, up, down, heads):
        levels = [fine(x)]
        levels += [middle(levels[0])]
        levels += [coarse(levels[1])]
        for index in 1, 0:
            upsampled = functional.interpolate(levels[index + 1], scale_factor=2.0)
            levels[index] = up[index](torch.cat([upsampled, levels[index]], 1))
        for index, (downsample, join) in enumerate(down, 1):
            levels[index] = join(torch.cat([downsample(levels[index - 1]), levels[index]], 1))
        return torch.cat([f(level) for f, level in zip(heads, levels, strict=True)], 2)

    return FunctionalModule(
        run_detector,
        nn.Sequential(build_unit(3, 16, 3, 2), build_stage(16, 1), build_stage(32, 2)),
        build_stage(64, 2),
        nn.Sequential(build_stage(128, 1), FunctionalModule(run_sppf, build_unit(256, 128), build_unit(512, 256))),
        nn.ModuleList([build_block(192, 64), build_block(384, 128)]),
        nn.ModuleList(nn.ModuleList([build_unit(n, n, 3, 2), build_block(3 * n, 2 * n)]) for n in (64, 128)),
        nn.ModuleList(map(build_head, (64, 128, 256))),
    )


def build_face_embedder():
    """MobileFaceNet: inverted residual blocks with PReLU."""

    def build_unit(channels, filters, *window):
        return build_conv_block(channels, filters, *window, activation=lambda: nn.PReLU(filters))

    def build_block(channels, hidden, filters, stride):
        projection = build_conv_block(hidden, filters, activation=nn.Identity)
        body = build_unit(channels, hidden), build_unit(hidden, hidden, 3, stride, hidden), projection
        return build_residual(*body) if stride == 1 else nn.Sequential(*body)

    blocks, channels = [build_unit(3, 64, 3, 2), build_unit(64, 64, 3, 1, 64)], 64
    for hidden, filters, depth in (128, 64, 4), (256, 128, 6), (512, 128, 2):
        blocks += [
            build_block(channels, hidden, filters, 2),
            *(build_block(filters, 2 * filters, filters, 1) for _ in range(depth)),
        ]
        channels = filters
    return nn.Sequential(*blocks, build_unit(128, 512), nn.Conv2d(512, 512, 7, groups=512), nn.Conv2d(512, 128, 1))


def build_autoencoder(widths=(64, 128, 256)):
    """As in latent diffusion: group norms and swish before each convolution."""

    def build_unit(channels, filters):
        return nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, filters, 3, padding=1)

    def build_level(width, *deeper):
        inner = []
        if deeper:
            down, up = nn.Conv2d(width, deeper[0], 3, 2, 1), nn.Conv2d(deeper[0], width, 3, padding=1)
            inner = [down, build_level(*deeper), nn.Upsample(scale_factor=2), up]
        return nn.Sequential(*inner, build_residual(*build_unit(width, width), *build_unit(width, width)))

    return nn.Sequential(nn.Conv2d(3, widths[0], 3, padding=1), build_level(*widths), *build_unit(widths[0], 3))


def build_style_transfer():
    """Johnson's network: reflection padding, instance normalization and 9x9 kernels at both ends."""

    def build_reflect_conv(channels, filters, window, stride=1):
        return nn.Conv2d(channels, filters, window, stride, window // 2, padding_mode="reflect")

    def build_unit(channels, filters, *window):
        return nn.Sequential(
            build_reflect_conv(channels, filters, *window), nn.InstanceNorm2d(filters, affine=True), nn.ReLU()
        )

    down = build_unit(3, 32, 9), build_unit(32, 64, 3, 2), build_unit(64, 128, 3, 2)
    middle = [build_residual(build_unit(128, 128, 3), build_unit(128, 128, 3)[:2]) for _ in range(5)]
    up = [nn.Sequential(nn.Upsample(scale_factor=2), build_unit(2 * width, width, 3)) for width in (64, 32)]
    return nn.Sequential(*down, *middle, *up, build_reflect_conv(32, 3, 9))


def build_super_resolution():
    """ESRGAN's dense blocks, followed by a pixel shuffle."""

    def build_unit(channels, filters):
        return nn.Conv2d(channels, filters, 3, padding=1), nn.LeakyReLU(0.2)

    def build_block():
        dense_layers = [build_concat_skip(*build_unit(channels, 32)) for channels in range(64, 192, 32)]
        return FunctionalModule(lambda x, f: f(x) * 0.2 + x, nn.Sequential(*dense_layers, build_unit(192, 64)[0]))

    return nn.Sequential(
        build_unit(3, 64)[0], build_block(), build_block(), build_block(), build_unit(64, 48)[0], nn.PixelShuffle(4)
    )
