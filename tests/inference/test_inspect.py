import csv
import json
import re
import time
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import (
    FAMILIES,
    TINY,
    create_random_model,
    create_random_pixels,
    create_small_family_model,
    create_small_model,
    mark_slow_except,
    start_chromium,
    write_images,
)
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_images
from sklearn.decomposition import PCA

import vit_jax
from vit_jax import UserError
from vit_jax.analysis import embeddings, receptive_fields
from vit_jax.analysis.activations import capture_activations
from vit_jax.analysis.attention import compute_mean_distance, compute_rollout

GRID, PATCHES = (3, 5), 15


def create_mean_weights(pooled_count, token_count):
    return np.eye(token_count, dtype="f")[:pooled_count].mean(0, keepdims=True)


def create_images(model, count=2):
    return np.uint8(127.5 * (create_random_pixels(model, count) + 1))


@pytest.mark.parametrize("prefix_count", [0, 1, 2])
def test_rollout_and_distance_of_identity_and_uniform_attention(prefix_count):
    tokens = prefix_count + PATCHES
    pooling_weights = create_mean_weights(prefix_count or None, tokens)
    identity = np.broadcast_to(np.eye(tokens, dtype="f"), (1, 2, tokens, tokens))
    uniform = np.full_like(identity, 1 / tokens)
    identity_rollout = (
        0 if prefix_count else 1 / PATCHES
    )  # A class token that attends to itself gives patches no weight.
    np.testing.assert_allclose(
        compute_rollout([identity] * 3, GRID, pooling_weights),
        np.full((1, *GRID), identity_rollout),
        1e-6,
    )
    uniform_rollout = (1 - 0.5**3) / tokens + 0.5**3 * identity_rollout
    np.testing.assert_allclose(
        compute_rollout([uniform] * 3, GRID, pooling_weights),
        np.full((1, *GRID), uniform_rollout),
        1e-5,
    )
    centers = 16 * np.array(list(np.ndindex(GRID)))
    np.testing.assert_array_equal(compute_mean_distance(identity, GRID, 16), 0)
    np.testing.assert_allclose(
        compute_mean_distance(uniform, GRID, 16), cdist(centers, centers).mean(), 1e-5
    )


def test_rollout_composes_layers_in_order():
    first, second = (np.eye(16, dtype="f") for _ in range(2))
    first[3], second[0] = first[1 + 1 * 5 + 4], second[3]  # Class <- patch (0, 2) <- patch (1, 4).
    expected = np.zeros(GRID)
    expected[0, 2] = expected[1, 4] = 0.25
    layers, pooling_weights = [first[None, None], second[None, None]], create_mean_weights(1, 16)
    np.testing.assert_allclose(compute_rollout(layers, GRID, pooling_weights)[0], expected)


def test_activations_of_any_layer_are_extracted_without_changing_the_jaxpr():
    model = create_random_model(image_size=(12, 20), scan=True, remat=True, **TINY | {"depth": 3})
    images = create_images(model, 3)
    jaxpr = str(jax.make_jaxpr(lambda x: model(x))(create_random_pixels(model)))
    first, last = vit_jax.attention(model, images, [0, -1], batch=2)
    assert first.shape == last.shape == (3, 2, 16, 16)
    np.testing.assert_allclose(last.sum(-1), 1, atol=1e-5)
    expected = jax.jit(lambda x: model.encode_pixels(x))(vit_jax.preprocess(model, images))
    np.testing.assert_allclose(model.norm(vit_jax.tokens(model, images)), expected, atol=1e-5)
    normalized_jaxprs = [
        re.sub(r"0x\w+", "", x)
        for x in (jaxpr, str(jax.make_jaxpr(lambda x: model(x))(create_random_pixels(model))))
    ]
    assert normalized_jaxprs[0] == normalized_jaxprs[1]
    with pytest.raises(UserError, match=r"layers=3 is out of range.*layers 0 to 2"):
        vit_jax.attention(model, images, 3)
    with pytest.raises(UserError, match="no layer whose attention"):
        vit_jax.attention(create_small_family_model("Mixer-S/16"), images)


def test_filter_components_match_scikit_learn_pca():
    model = create_random_model("ViT-Ti/4", image_size=8, **TINY | {"width": 64})
    expected = PCA(28, svd_solver="full").fit(model.patches.projection.kernel[...].T).components_
    cosines = (embeddings.compute_filter_components(model).reshape(28, -1) * expected).sum(1)
    np.testing.assert_allclose(np.abs(cosines), 1, atol=1e-3)


def test_position_similarity_does_not_transpose_the_grid():
    model = create_random_model(image_size=(12, 20), **TINY)
    model.positions[...] = np.eye(16, dtype="f")[
        [15, *np.repeat([0, 1, 2], 5)]
    ]  # Depends only on the row.
    expected = np.broadcast_to(np.eye(3)[:, None, :, None], GRID * 2)
    np.testing.assert_allclose(embeddings.compute_position_similarity(model), expected, atol=1e-6)


@pytest.mark.slow
def test_resnet_field_matches_the_theoretical_receptive_field(tmp_path):
    model = create_small_family_model("ResNet-18", units=(2,), image_size=96)
    outputs = vit_jax.inspect(model, create_images(model), tmp_path / "out")
    # The stem and pooling have a radius of 5 px, and each 3x3 convolution adds 4 px.
    for field, radius in zip(outputs["receptive_fields"], (13, 21), strict=True):
        rows = np.flatnonzero(field.any(1))
        assert (rows[0], rows[-1]) == (48 - radius, 48 + radius)
    assert outputs["radii"][0] < outputs["radii"][1]


def test_half_mass_radius_of_a_disk():
    disk = np.hypot(*np.mgrid[-60:61, -80:81]) <= 50
    assert receptive_fields.compute_half_mass_radius(disk) == pytest.approx(50 / 2**0.5, abs=0.2)


@pytest.mark.parametrize(
    "kind", mark_slow_except(["headless"], ["headless", "wide", "mean", "distilled", "hybrid"])
)
def test_inspect_writes_every_figure_at_any_batch_size(kind, tmp_path, cli, cli_error):
    model, out = create_small_model(kind), tmp_path / "out"
    if kind == "wide":  # No image file format has ten channels.
        vit_jax.inspect(model, images := create_images(model, 3), out, batch=2)
    else:
        vit_jax.convert(model, tmp_path / "model")
        images = write_images(tmp_path / "images", {"a": 3})
        result = json.loads(cli("inspect", tmp_path / "model", images, "--out", out, "--json"))
        assert result["path"] == str(out / "report.html")
        assert "already exists" in cli_error("inspect", tmp_path / "model", images, "--out", out)
    assert len(list(out.glob("*.png"))) == 5
    assert len(list(out.glob("rollout/*.png"))) == 3
    spec, arrays = model.spec, np.load(out / "inspection.npz")
    layers = vit_jax.attention(model, images, range(spec.depth))
    distances = [compute_mean_distance(maps, spec.grid, spec.stride).mean(0) for maps in layers]
    np.testing.assert_allclose(arrays["distance"], distances, rtol=1e-4)
    pooling_weights = create_mean_weights(spec.pooled_token_count, spec.token_count)
    expected = compute_rollout(layers, spec.grid, pooling_weights)
    np.testing.assert_allclose(arrays["rollout"], expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_notes"),
    [
        ("BiT-R50x1", ["no attention maps", "no single position embedding"]),
        ("Mixer-S/16", ["no attention maps", "no single position embedding"]),
        ("Swin-T", ["no global attention over", "no single position embedding"]),
        (
            "Perceiver",
            ["no global attention", "no filters", "no single position", "No layer of this"],
        ),
        ("T2T-ViT-7", ["no filters"]),
        ("CeiT-T", []),
    ],
)
def test_inapplicable_figures_are_replaced_by_notes(name, expected_notes, tmp_path):
    model = create_small_family_model(name, num_classes=0)
    vit_jax.inspect(model, create_images(model), tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert all(line in page for line in expected_notes)
    lines = re.findall(r"<p>(This model|No layer)", page)
    assert len(lines) == len(expected_notes)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_supports_activation_capture(name):
    model = create_small_family_model(name, scan=True, remat=True)
    assert jax.eval_shape(
        lambda x: capture_activations(model, x), create_random_pixels(model)
    ).tokens


@pytest.mark.slow
def test_peak_memory_is_independent_of_image_count(tmp_path):
    model = create_random_model(image_size=48, **TINY | {"heads": 8})  # 1.3 MB of maps per image.
    peaks = []
    for index, count in enumerate((16, 16, 160)):
        directory = write_images(tmp_path / f"in{index}", {"a": count})
        tracemalloc.start()
        vit_jax.inspect(model, directory, tmp_path / f"out{index}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10e6


def read_patch_brightness(browser, rows, columns):
    return np.reshape(
        browser.execute_script(
            """const [rows, columns] = arguments, canvas = document.querySelector("canvas");
            const cellSize = canvas.width / columns;
            const context = canvas.getContext("2d");
            const data = context.getImageData(0, 0, canvas.width, canvas.height).data;
            return Array.from({length: rows * columns}, (_, i) => data[4 * Math.floor(
              Math.floor((Math.floor(i / columns) + 0.5) * cellSize) * canvas.width
              + (i % columns + 0.5) * cellSize)]);""",
            rows,
            columns,
        ),
        (rows, columns),
    )


def select_and_hover(browser, cell, grid, **choices):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.select import Select

    for name, index in choices.items():
        Select(browser.find_element("name", name)).select_by_index(index)
    canvas = browser.find_element("tag name", "canvas")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
    fractions = (np.array(cell) + 0.5) / grid - 0.5
    offset = round(fractions[1] * canvas.size["width"]), round(fractions[0] * canvas.size["height"])
    ActionChains(browser).move_to_element_with_offset(canvas, *offset).perform()
    deadline = time.monotonic() + 20
    while browser.find_element("name", "query").text != "Query: row {}, column {}".format(*cell):
        assert time.monotonic() < deadline


@pytest.mark.slow
def test_hovering_over_a_patch_in_chromium_shows_its_attention(tmp_path):
    model, name = (
        create_small_model("distilled", image_size=(24, 40)),
        "<img src=x onerror=alert(1)>",
    )
    files = [tmp_path / "gray.png", tmp_path / f"{name}.png"]
    for file, level in zip(files, (90, 250), strict=True):
        Image.new("RGB", (40, 24), (level, 40, 200)).save(file)
    vit_jax.inspect(model, files, tmp_path / "out")
    attention_weights = vit_jax.attention(model, files[1], 1)[0, 1, 2 + 1 * 5 + 3, 2:].reshape(GRID)
    with start_chromium() as browser:
        browser.set_window_size(1200, 1000)
        browser.get((tmp_path / "out/report.html").as_uri())
        assert name in browser.find_element("name", "image").text
        select_and_hover(browser, (1, 3), GRID, image=1, layer=1, head=2)
        assert not browser.get_log("browser")
        assert not browser.execute_script("return performance.getEntriesByType('resource')")
        expected = 250 * (0.1 + 0.9 * attention_weights / attention_weights.max())
        np.testing.assert_allclose(read_patch_brightness(browser, *GRID), expected, atol=10)


@pytest.mark.slow
def test_pretrained_b16_on_eight_photographs(tmp_path, real_data):
    files = sorted(real_data("flowers-150").glob("*/*.jpg"))[::25] + load_sample_images().filenames
    outputs = vit_jax.inspect(vit_jax.load("google/vit-base-patch16-224"), files, tmp_path / "out")
    page = tmp_path / "out/report.html"
    assert len(files) == 8
    assert page.stat().st_size < 20e6
    with (tmp_path / "out/attention-distance.csv").open() as table:
        min_distances = [float(row["min over heads"]) for row in csv.DictReader(table)]
    assert min_distances[0] < 16 < 80 < min_distances[-1]
    flower = outputs["rollout"][-1]
    assert flower[4:10, 5:9].mean() > 1.3 * np.r_[flower[:, :2], flower[:, -2:]].mean()
    similarity = outputs["position_similarity"][3, 4]
    assert min(similarity[3].mean(), similarity[:, 4].mean()) > similarity.mean() + 0.2
    with start_chromium() as browser:
        browser.set_window_size(1200, 1000)
        browser.get(page.as_uri())
        select_and_hover(browser, (7, 7), (14, 14), image=7, layer=11, head=12)
        assert not browser.get_log("browser")


@pytest.mark.peers
def test_tour_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[2] / "docs/tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert list(tmp_path.glob("tour-*/digits.onnx"))
    printed = "".join(x.get("text", "") for cell in notebook.cells for x in cell.get("outputs", []))
    assert float(re.search(r"Test top-1: ([\d.]+)%", printed)[1]) > 80
