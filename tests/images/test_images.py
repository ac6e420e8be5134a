import io
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import shoal
from shoal.images import Folder, Images, normalise
from shoal.images.decoding import pixels_in, top_of


def picture(width=300, height=200):
    across, down = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.stack([across, down, 255 - across], -1).astype(np.uint8))


def save(path, image, kind="JPEG", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, kind, **options)


def centre(image, size):
    """torchvision's Resize and CenterCrop."""
    scale = size / 0.875 / min(image.size)
    image = image.resize([round(side * scale) for side in image.size], Image.Resampling.BILINEAR)
    left, top = ((side - size) // 2 for side in image.size)
    return torch.from_numpy(
        np.array(image.convert("RGB").crop((left, top, left + size, top + size)))
    )


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("size", [28, 168])
def test_files_as_people_have_them_read_as_the_clean_one(tmp_path, cached, size):
    root, colour, grey = tmp_path / "train", picture(), picture().convert("L")
    turned = Image.Exif()
    turned[0x0112] = 6
    save(root / "colour" / "a.jpg", colour)
    save(root / "colour" / "b.JPEG", colour, "PNG")
    save(root / "colour" / "c.Jpg", colour.convert("CMYK"))
    save(root / "colour" / "d", colour, progressive=True)
    save(root / "colour" / "e.dat", colour.convert("RGBA"), "PNG")
    save(root / "colour" / "f.jpg", colour.rotate(90, expand=True), exif=turned)
    save(root / "colour" / "more" / "g é.webp", colour, "WEBP")
    save(root / "grey" / "a.jpg", grey)
    save(root / "grey" / "b.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG")
    save(root / "grey" / "c.png", grey.convert("P"), "PNG")
    save(root / ".ipynb_checkpoints" / "a.jpg", grey)
    for stray in (
        "README.txt",
        "grey/Thumbs.db",
        "grey/._a.jpg",
        "colour/.DS_Store",
        "notes/a.txt",
    ):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("BMW cars, and P5 2 2 1 others")
    folder = Folder(root)
    assert folder.classes == ["colour", "grey"] and folder.labels.tolist() == [0] * 7 + [1] * 3
    images = Images(folder, size, cache=tmp_path / "cache" if cached else None)
    for pixels, label in map(images.__getitem__, range(len(images))):
        assert pixels.dtype == torch.uint8 and pixels.is_contiguous()
        assert (pixels.float() - centre((colour, grey)[label], size)).abs().mean() < 3.5


@pytest.mark.parametrize("by", [1, 2, 4, 8])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"restart_marker_blocks": 3}, {"progressive": True}],
    ids=str,
)
def test_decoding_the_top_alone_gives_the_same_pixels(tmp_path, options, mode, by):
    noise = np.random.default_rng(0).integers(0, 256, (100, 61, 3), np.uint8)
    save(path := tmp_path / "a.jpg", Image.fromarray(noise).convert(mode), **options)
    (image := Image.open(path)).draft(None, (61 // by, 100 // by))
    whole = np.asarray(image.convert("RGB"))
    for rows in range(8, 101):
        found = pixels_in(Image.open(path), (8, 0, 61, rows), min(rows, 53) // by)
        assert np.array_equal(found, whole[: round(rows / by), 8 // by : round(61 / by)])
    top = top_of(Image.open(path), 16, by)
    assert top is None if "progressive" in options else len(top) == 16 // by + 4


@pytest.mark.parametrize("kind", ["JPEG", "MPO"])
def test_a_large_photograph_is_decoded_at_a_reduced_size(kind):
    picture, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    picture.save(
        file, kind, **{"save_all": True, "append_images": [picture]} if kind == "MPO" else {}
    )
    with Image.open(file) as image:
        assert image.format == kind
        assert np.array_equal(pixels_in(image, (0, 0, 256, 256), 30), np.full((32, 32, 3), 255))


def test_a_damaged_jpeg_is_refused_or_read_as_pillow_does(tmp_path):
    dice, path, verdicts = np.random.default_rng(0), tmp_path / "a.jpg", set()
    save(path, Image.fromarray(dice.integers(0, 256, (64, 64, 3), np.uint8)))
    sound = path.read_bytes()

    def read(decode):
        try:
            return decode(Image.open(io.BytesIO(content))).tobytes()
        except OSError:
            return None

    for _ in range(300):
        content = bytearray(sound)
        for at in dice.integers(180, 700, 2):  # Huffman tables, and the first rows
            content[at : at + dice.integers(2)] = [dice.choice([0, 255, 7])]
        expected = read(lambda image: np.asarray(image)[:40])
        assert read(lambda image: pixels_in(image, (0, 0, 64, 40), 64)) == expected
        verdicts.add(expected is None)
    assert verdicts == {False, True}


def test_validation_may_lack_classes_but_have_no_others(tmp_path):
    for name in ("ant", "bée", "cat"):
        save(tmp_path / "train" / name / "a.jpg", picture())
    save(tmp_path / "val" / unicodedata.normalize("NFD", "bée") / "a.jpg", picture())
    classes = Folder(tmp_path / "train").classes
    assert Folder(tmp_path / "val", classes).labels.tolist() == [1]
    save(tmp_path / "val" / "dog" / "a.jpg", picture())
    with pytest.raises(shoal.ShoalError, match="training lacks: dog"):
        Folder(tmp_path / "val", classes)
    with pytest.raises(shoal.ShoalError, match="no images in folders"):
        Folder(tmp_path / "val" / "dog")


@pytest.mark.parametrize("length", [0, 10, 2000])
@pytest.mark.parametrize("cached", [False, True])
def test_an_unreadable_image_is_named(tmp_path, length, cached):
    save(path := tmp_path / "train" / "ant" / "cut short.jpg", picture())
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(shoal.ShoalError, match=r"cut short\.jpg"):
        Images(Folder(tmp_path / "train"), cache=tmp_path / "cache" if cached else None)[0]
    assert not list(tmp_path.glob("cache/*.[pu]*"))


def test_pixels_of_no_known_range_and_the_wrong_folder_are_named(tmp_path):
    save(tmp_path / "train" / "ant" / "a.tif", Image.new("F", (9, 9), 0.5), "TIFF")
    with pytest.raises(shoal.ShoalError, match=r"a\.tif: its pixels have 32 bits"):
        Images(Folder(tmp_path / "train"))[0]
    with pytest.raises(shoal.ShoalError, match="such as its train"):
        Folder(tmp_path)


@pytest.mark.parametrize("cached", [False, True])
def test_indices_count_from_either_end(tmp_path, cached):
    for label, name in enumerate(["ant", "bee", "cricket"]):
        save(tmp_path / "train" / name / "a.png", Image.new("L", (9 + label, 9), label), "PNG")
    images = Images(Folder(tmp_path / "train"), 8, cache=tmp_path if cached else None)
    for index in range(-3, 3):
        pixels, label = images[index]
        assert label == index % 3 and (pixels == label).all()
    for index in (-4, 3):
        with pytest.raises(IndexError, match="size 3"):
            images[index]


@pytest.mark.parametrize(
    ("name", "value"), [("shift", -1), ("shift", 2.5), ("shift", 8), ("cache", True)]
)
def test_bad_options_are_named_before_any_image_is_read(tmp_path, name, value):
    save(tmp_path / "ant" / "a.jpg", picture())
    with pytest.raises(shoal.ShoalError, match=f"{name}={value}"):
        Images(Folder(tmp_path), 8, training=True, **{name: value})


def test_the_cache_follows_the_folder(tmp_path):
    for shade in (0, 200):
        save(tmp_path / "train" / "ant" / "a.png", Image.new("L", (9 + shade, 9), shade), "PNG")
        assert (Images(Folder(tmp_path / "train"), 8, cache=tmp_path)[0][0] == shade).all()


def test_training_crops_cover_the_standard_areas_and_ratios(tmp_path):
    save(tmp_path / "ant" / "a.png", picture(200, 200), "PNG")
    images, found = Images(Folder(tmp_path), 32, training=True), []
    torch.manual_seed(0)
    for _ in range(200):
        pixels = images[0][0].float() / 255 * 32 / 31
        found.append([pixels[0, -1, 0] - pixels[0, 0, 0], pixels[-1, 0, 1] - pixels[0, 0, 1]])
    across, down = torch.tensor(found).T
    area, ratio = across.abs() * down, across.abs() / down
    assert (
        0.07 < area.min() < 0.12 and area.max() > 0.85 and 0.4 < (across < 0).float().mean() < 0.6
    )
    assert 0.7 < ratio.min() < 0.8 and 1.25 < ratio.max() < 1.4


def test_small_images_are_shifted(tmp_path):
    save(tmp_path / "ant" / "a.png", Image.new("L", (8, 8), 9), "PNG")
    assert (Images(Folder(tmp_path), 8, shift=2)[0][0] == 9).all()
    images = Images(Folder(tmp_path), 8, training=True, shift=2)
    assert {int(images[0][0][..., 0].count_nonzero()) for _ in range(400)} == {
        36,
        42,
        48,
        49,
        56,
        64,
    }


def test_normalising():
    batch = normalise(torch.full((2, 4, 4, 3), 255, dtype=torch.uint8))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert_close(batch[0, :, 0, 0], torch.tensor([0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225]))
    with pytest.raises(shoal.ShoalError, match=r"takes bytes .* not torch\.float32"):
        normalise(torch.rand(2, 4, 4, 3))
