import pytest

from stackbisect import redaction
from stackbisect.output import Output
from stackbisect.redaction import redact, remember_secrets


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction._known, "values", ())


@pytest.mark.parametrize(
    "form",
    [
        "https://user:{}@host/simple",
        "https://host/t/{}/conda-forge",
        "https://host/a.whl?X-Amz-Signature={}&part=1",
        "https://host/repo.git?ref=main&private_token={}",
        "env HF_TOKEN={} python",
        "env 'DEPLOY_PAT={}' python",
        'export DB_PASSWD="{}"; python',
        "upload --api-key={} now",
        "> Authorization: Bearer {}",
    ],
)
def test_a_secret_is_known_by_its_form(form):
    masked = form.format("***").replace("user:", "")
    assert redact(form.format("s3cret-0123456789abc")) == masked == redact(masked)


@pytest.mark.parametrize(
    "text", ["tokenizers==0.13.3", "secret = load()", "PATH=/bin LD_LIBRARY_PATH=/lib", "a?b=1"]
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "settings",
    [
        {"my_token": "k3y/0f+it"},
        ["--env", "MY_TOKEN=k3y/0f+it"],
        ["--run", "cd x && MY_TOKEN='k3y/0f+it' ./check"],
        {"include": [{"env": {"API_KEY": ["other", "k3y/0f+it"]}}]},
        {"PIP_INDEX_URL": "https://someone:k3y%2F0f%2Bit@host/simple"},
        {"PRIVATE_KEY": "first line\nk3y/0f+it\n"},
    ],
)
def test_a_secret_that_was_given_is_masked_where_it_stands_bare(settings):
    remember_secrets(settings)
    assert redact("someone sent k3y/0f+it, or k3y%2F0f%2Bit") == "someone sent ***, or ***"


def test_the_start_of_a_long_secret_is_masked_too():
    remember_secrets({"TOKEN": "0123456789abcdefghijklmnop"})
    assert redact("cut: 0123456789abcdefghi... next") == "cut: ***... next"


def test_values_that_are_not_secrets_do_not_garble_a_run():
    text = "true 4096 /run/token.txt horovod"
    names = ["USE_TOKEN", "TOKEN_LIMIT", "TOKEN_FILE", "DB_PASSWORD"]
    remember_secrets(dict(zip(names, text.split(), strict=True)))
    assert redact(text) == text


def test_a_log_does_not_split_a_secret_in_an_endless_line(tmp_path):
    remember_secrets({"TOKEN": "abc123def456"})
    with Output("command", tmp_path / "log", None) as output:
        output.feed(b"word " * 30_000 + b"abc12")
        output.feed(b"3def456 end")
    assert (tmp_path / "log").read_text().endswith("word *** end")
