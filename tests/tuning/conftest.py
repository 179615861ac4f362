import pytest


@pytest.fixture
def no_plots(monkeypatch):
    """plotly.js is 5 MB of each report."""
    monkeypatch.setattr("distrain.sweeps.report.page._plotly_js", lambda: "")
