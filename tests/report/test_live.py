from types import SimpleNamespace

from treadle import report


def test_only_a_kernel_is_a_notebook(monkeypatch):
    assert not report.in_notebook()
    monkeypatch.setattr("IPython.get_ipython", SimpleNamespace)
    assert not report.in_notebook()
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=object()))
    assert report.in_notebook()


def test_the_plot_is_displayed_once_and_then_updated(monkeypatch):
    shown, updates = [], []

    def display(bundle, **_):
        shown.append(bundle["text/html"])
        return SimpleNamespace(update=lambda bundle, **_: updates.append(bundle["text/html"]))

    monkeypatch.setattr("IPython.display.display", display)
    rows = [{"step": step, "split": "train", "loss": 1 / step} for step in (1, 2, 3)]
    plot = report.LivePlot()
    for count in range(4):
        plot.update(rows[:count])
    assert [html.count("<circle") for html in shown] == [1]
    assert [html.count("<circle") for html in updates] == [2, 3]
