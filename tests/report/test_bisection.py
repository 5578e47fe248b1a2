from tests.commands import stackbisect
from tests.repositories import Repo

HOSTILE = "<script>document.title='taken'</script><img src=x onerror=alert(1)> {{ 7*7 }}"


def test_the_page_gives_the_answer_offline_and_keeps_users_text_as_text(
    page, tmp_path, empty_cache
):
    repo = Repo(tmp_path / "repository")
    repo.line(3, {})
    culprit = repo.commit({"bug": f"fine\nerror: {HOSTILE}"}, message=HOSTILE, tag="v2")
    repo.commit()
    check = ["--run", "! grep -s error bug"]
    ran = stackbisect("bisect", "HEAD~4", "HEAD", *check, out=tmp_path / "out", cwd=repo.path)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto((ran.out / "index.html").as_uri())

    assert requested == [page.url]
    assert page.inner_text("h1") == "v2 is the culprit"
    assert culprit in page.inner_text("body")
    assert page.inner_text("body").count(HOSTILE) >= 2
    assert page.inner_text("pre .added") == f"+ error: {HOSTILE}"
    for name in ("fix.patch", "report.md"):
        link = page.get_by_role("link", name=name).first.get_attribute("href")
        assert (ran.out / link).is_file()
    assert page.locator("script, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    logs = [link.get_attribute("href") for link in page.locator("a:text-is('log')").all()]
    assert len(set(logs)) == ran.result["runs"]
    assert all((ran.out / log).is_file() for log in logs)
