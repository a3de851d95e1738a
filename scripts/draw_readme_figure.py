"""Draw docs/phantoms.png: the preprocessing stages of a phantom."""

from pathlib import Path

from matplotlib.figure import Figure

from mammo_tf.framework import tf
from mammo_tf.phantoms.breast import make_phantom
from mammo_tf.transforms.augment import rotate_image
from mammo_tf.transforms.content import check_image, extract_breast
from mammo_tf.transforms.model_input import make_breast_input, to_network_input

pixels = tf.constant(make_phantom(3, mass=True, laterality="R", background=0.12).pixels)
view = make_breast_input(check_image(pixels), (512, 320), cropped=True).pixels
panels = {
    "As read": pixels,
    "Marker removed": extract_breast(pixels),
    "What the network sees": view,
    "An augmented copy": rotate_image(to_network_input(view)[::-1], 10.0)[..., 0],
}
figure = Figure(figsize=(9, 3.5), layout="constrained")
ratios = [image.shape[1] / image.shape[0] for image in panels.values()]
for axes, (title, image) in zip(figure.subplots(1, 4, width_ratios=ratios), panels.items(), strict=True):
    axes.imshow(image, cmap="gray", vmin=0)
    axes.set_title(title, fontsize=11)
    axes.set_axis_off()
figure.savefig(Path(__file__).parents[1] / "docs" / "phantoms.png", dpi=90)
