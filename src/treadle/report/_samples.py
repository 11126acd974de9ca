"""The report's sections on a model's outputs: confusion matrix, predictions, reconstructions.

Their arrays are kept in the run directory, so that the report can be rebuilt without the data.
"""

import base64
import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from treadle import run
from treadle.report._pictures import as_pixels, class_name, readable_confusion

Samples = Mapping[str, NDArray[Any]]

MAX_IMAGES = 40
_FILE = "report.npz"
_MAX_SIDE = 128


def save_samples(run_dir: Path, samples: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **samples)
    run.write_atomically(run_dir / _FILE, buffer.getvalue())


def load_samples(run_dir: Path) -> Samples:
    try:
        with np.load(io.BytesIO((run_dir / _FILE).read_bytes()), allow_pickle=False) as file:
            return dict(file)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        warnings.warn(
            f"{run_dir / _FILE} is damaged ({error}), so the report shows no images.", stacklevel=3
        )
        return {}


def sample_sections(samples: Samples) -> Iterator[tuple[str, str]]:
    """Each section's title and HTML."""
    classes = samples["classes"].tolist() if "classes" in samples else None
    when = f"At step {samples.get('step')}."
    if "confusion" in samples:
        yield "Confusion matrix", _confusion(samples["confusion"], classes, when)
    if "reconstructions" in samples:
        pairs = zip(samples["images"], samples["reconstructions"], strict=True)
        cells = [f"<figure class=pair>{_image(a)}{_image(b)}</figure>" for a, b in pairs]
        note = f"{when} Each original has its reconstruction to the right."
        yield "Reconstructions", _gallery(note, cells)
    elif "predictions" in samples:
        labels = samples.get("labels", samples["predictions"])
        rows = zip(samples["images"], labels, samples["predictions"], strict=True)
        cells = [
            _prediction(image, int(label), int(guess), classes) for image, label, guess in rows
        ]
        yield "Predictions", _gallery(f"{when} Wrong ones are marked &#10007;.", cells)


def _confusion(matrix: NDArray[Any], classes: list[str] | None, when: str) -> str:
    counts, shares, names = readable_confusion(matrix, classes)
    note = f"{when} Rows are true classes, columns predicted ones."
    if len(names) < len(matrix):
        note += f" These are the {len(names)} most confused of {len(matrix)} classes."
    upright = " class=upright" if max(map(len, names)) > 3 else ""
    head = "".join(f"<th{upright}><span>{escape(name)}</span></th>" for name in names)
    rows = [f"<tr><td></td>{head}<th>recall</th></tr>"]
    for index, name in enumerate(names):
        cells = "".join(
            f'<td style="background:rgba(0,114,178,{share**0.6:.2f})'
            f'{";color:#fff" if share > 0.5 else ""}">{f"{count:.0f}" if count else ""}</td>'
            for count, share in zip(counts[index], shares[index], strict=True)
        )
        recall = f"{shares[index, index]:.1%}" if counts[index].any() else ""
        rows.append(f"<tr><th>{escape(name)}</th>{cells}<td>{recall}</td></tr>")
    return f"<p>{note}</p><div class=wide><table class=confusion>{''.join(rows)}</table></div>"


def _prediction(image: NDArray[Any], label: int, guess: int, classes: list[str] | None) -> str:
    caption = escape(class_name(guess, classes))
    if label == guess:
        return f"<figure>{_image(image)}<figcaption>{caption}</figcaption></figure>"
    caption = f"&#10007; {caption}<br>is {escape(class_name(label, classes))}"
    return f"<figure class=wrong>{_image(image)}<figcaption>{caption}</figcaption></figure>"


def _gallery(note: str, cells: list[str]) -> str:
    return f"<p>{note}</p><div class=gallery>{''.join(cells)}</div>"


def _image(pixels: NDArray[Any]) -> str:
    image = Image.fromarray(as_pixels(pixels))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return (
        f'<img alt="" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
    )
