"""Debian's Chromium and Firefox, headless. A script error, a breach of the policy or an outside request is a fault."""

import base64
import re
from contextlib import closing, contextmanager
from io import BytesIO

import numpy as np
from PIL import Image

from tests.needs import debian_tool, python_module

_CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
_FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "browser.region.update.enabled": False,
    "dom.push.connection.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.dns.forceResolve": "127.0.0.1",  # whatever else it would fetch for itself stays on this machine
    "network.proxy.type": 0,
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


@contextmanager
def launched(name):
    python_module("playwright")
    from playwright.sync_api import sync_playwright

    path = debian_tool({"chromium": "chromium", "firefox": "firefox-esr"}[name])
    with sync_playwright() as playwright:
        if name == "firefox":  # by WebDriver BiDi, which needs no build of Playwright's own
            options = {"channel": "moz-firefox", "firefox_user_prefs": _FIREFOX_PREFERENCES}
        else:
            options = {"args": _CHROMIUM_FLAGS.split(), "chromium_sandbox": False}
        with closing(getattr(playwright, name).launch(executable_path=path, **options)) as browser:
            yield browser


@contextmanager
def visiting(browser, url, password=None, name="anyone", width=1280, **options):
    """`page.questions` has what the page asked. Each is accepted while `page.agrees`."""
    faults = []

    def watch(page):
        def answer(dialog):
            (faults if dialog.type == "alert" else page.questions).append(dialog.message)
            dialog.accept() if page.agrees else dialog.dismiss()

        page.questions, page.agrees = [], True
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: re.search("Content.Security.Policy", line.text) and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.on("dialog", answer)

    with browser.new_context(base_url=url, viewport={"width": width, "height": 850}, **options) as context:
        context.set_default_timeout(40_000)
        context.on("page", watch)
        page = context.new_page()
        if password:
            page.goto("/sign-in")
            sign_in(page, name, password)
            page.locator("#jobs").wait_for()
        yield page
    assert not faults, faults


def sign_in(page, name, password):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Sign in").click()


def open_viewer(page, job):
    page.goto(f"/jobs/{job['id']}")
    wait_for_slice(page, "axial", "z = 15.0")  # the middle of the heart


def wait_for_slice(page, plane, caption):
    page.locator(f"#{plane} output", has_text=caption).wait_for()


def places_of(page, plane, color):
    """Where a view has this colour, as (right, down) from its centre, in fractions of its size."""
    page.locator("figure[aria-busy=true]").first.wait_for(state="detached")
    address = page.locator(f"#{plane} canvas").evaluate("canvas => canvas.toDataURL()")
    pixels = np.array(Image.open(BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"), dtype=int)
    leeway = 3 if isinstance(color, int) else 50  # a thin line seldom fills a pixel; no grey is this near its colour
    return (np.argwhere(np.abs(pixels - color).max(axis=-1) < leeway) / pixels.shape[:2] - 0.5)[:, ::-1]


def choose(page, structure, score):
    page.get_by_role("group", name=f"Score of {structure}", exact=True).get_by_label(score).check()


def save(page, words="Saved."):
    page.get_by_role("button", name="Save scores").click()
    page.locator("#structures [role=status]", has_text=re.compile(f"^{words}")).wait_for()
