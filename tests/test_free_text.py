import io
import pickle

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import widelimit as wl
from widelimit.cli.app import app
from widelimit.data.tables.free_text import TextEncoding, is_free_text

WORDS = ["the", "a", "room", "flat", "street", "near", "old", "new", "view", "door", "quiet", "park", "shop", "bus"]


def adverts(count, seed):
    """The price is the area, and 3 more if the advert says "renovated". The agent's remark says nothing."""
    rng = np.random.default_rng(seed)
    area, renovated = rng.standard_normal(count), rng.random(count) < 0.5
    texts = [" ".join(rng.permutation([*rng.choice(WORDS, 5), *["renovated"] * int(said)])) for said in renovated]
    remarks = [" ".join(rng.choice(WORDS, 5)) for _ in area]
    frame = pd.DataFrame({"advert": texts, "area": area, "remark": remarks})
    return frame, area + 3 * renovated + 0.1 * rng.standard_normal(count)


(FRAME, PRICE), (NEW, TRUTH) = adverts(160, 0), adverts(200, 1)


@pytest.fixture(scope="module")
def model():
    return wl.AutoRegressor().fit(FRAME, PRICE)


def test_text_that_helps_is_used_and_other_text_is_dropped(model):
    assert model.encoding_.columns == {"advert": "text", "area": "number"}
    rmse = np.sqrt(np.mean((model.predict(NEW.drop(columns="remark")) - TRUTH) ** 2))
    assert rmse < 0.5  # without the advert it is 1.5
    assert model.held_out_["rmse"] == pytest.approx(rmse, rel=0.3)
    np.testing.assert_allclose(model.feature_importances_, [2.25 / 3.25, 1 / 3.25, 0], atol=0.1)


def test_other_spellings_and_unknown_or_missing_text(model):
    texts = ["the old flat near a park", "the old flat near a park RENOVATION", "", None, "公寓"]
    plain, renovated, *unknown = model.predict(pd.DataFrame({"advert": texts, "area": 0.0}))
    assert renovated - plain > 1.5
    np.testing.assert_allclose(unknown, unknown[0])
    assert 0.75 < unknown[0] < 2.25  # the average advert adds 1.5


def test_a_file_and_a_pickle_hold_the_n_grams(model, tmp_path):
    wl.save(model, tmp_path / "m.wl")
    assert b"widelimit.data" not in pickle.dumps(model)
    for again in (wl.load(tmp_path / "m.wl"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(again.predict(NEW[:1]), model.predict(NEW)[:1], atol=1e-6)


def test_useless_text_changes_no_prediction_unless_it_is_kept(caplog):
    frame, area = FRAME[["remark", "area"]][:60], FRAME["area"][:60] + 0.1 * TRUTH[:60]
    expected = wl.AutoRegressor().fit(frame[["area"]], area).predict(NEW)
    np.testing.assert_allclose(wl.AutoRegressor().fit(frame, area).predict(NEW), expected, atol=1e-6)
    assert "Dropping remark: its text does not help" in caplog.text
    for settings in ({}, {"net": "mlp"}):
        assert wl.AutoRegressor(keep="Remark", **settings).fit(frame, area).encoding_.columns["remark"] == "text"


def test_text_alone_with_gaps_and_with_repeats():
    gaps = FRAME[["advert"]].where(np.arange(160)[:, None] % 10 > 0)
    labels, truth = (frame["advert"].str.contains("renovated").to_numpy(bool) for frame in (FRAME, NEW))
    assert wl.AutoClassifier().fit(FRAME["advert"].tolist(), labels).score(NEW["advert"].tolist(), truth) > 0.95
    assert wl.AutoClassifier().fit(gaps, labels).score(NEW, truth) > 0.95
    rows = np.arange(110) % 80
    repeated = wl.AutoClassifier().fit(FRAME[["advert"]].iloc[rows], labels[rows])
    assert repeated.encoding_.columns == {"advert": "category"}
    assert repeated.score(NEW, truth) > 0.9


def test_codes_and_categories_are_no_text():
    assert is_free_text(FRAME["advert"])
    for column in (FRAME["advert"].astype("category"), [f"Order {at}" for at in range(99)], WORDS * 3):
        assert not is_free_text(pd.Series(column))


def test_the_n_grams_of_a_model_file_keep_their_meaning():
    grams = " new ", "new york", "york new", "yor", "k ", " ! ", "newy"
    outputs = TextEncoding("", grams, np.eye(7)).outputs(pd.Series(["NEW  York! new"]))
    np.testing.assert_allclose(outputs, np.array([[1, 1, 0, 1, 1, 1, 0]]) / np.sqrt(5))


def test_the_command_line(model, tmp_path, monkeypatch):
    def run(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    FRAME.assign(y=PRICE).to_csv("t.csv", index=False)
    (new := NEW[:3].assign(advert=["12", "", "renovated, quiet"])).to_csv("new.csv", index=False)
    assert "Importance: advert" in run("fit t.csv -o m.wl")
    assert "advert (text)" in run("info m.wl")
    table = pd.read_csv(io.StringIO(run("predict m.wl new.csv")))
    assert list(table) == ["prediction", "std", "advert", "remark"]
    np.testing.assert_allclose(table["prediction"], model.predict(new), atol=1e-3)
