"""Drives the page in the Chromium on PATH. Nothing is downloaded, and no name but loopback resolves."""

import itertools
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from support.servers import wait_until

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--force-prefers-reduced-motion",  # Animations take much CPU time without a GPU.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SCREENS = {"desktop": (1280, 720), "phone": (390, 720)}
# Whether the node's last line is on the screen, and neither scrolled out of its box nor covered.
_IS_IN_VIEW = """
    const node = document.querySelector(arguments[0]), lines = node?.getClientRects();
    if (!lines?.length) return false;
    const { left, right, top, bottom } = lines[lines.length - 1];
    return [top + 2, bottom - 2].every((y) => node.contains(document.elementFromPoint((left + right) / 2, y)));
"""


def start_chromium():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not on PATH (Debian: apt-get install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.timeouts = {"script": 120_000}
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    # Given a driver's path, selenium does not run its manager, which downloads drivers and reports usage.
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    """Selectors apply to the whole document; field names, to the open tab."""

    def __init__(self, driver, url, screen="desktop"):
        self.driver, self.tab = driver, "complete"
        driver.get("about:blank")
        self.resize(screen)
        driver.get_log("browser")
        driver.get(url)
        assert self.all("#model"), self.text("body")
        wait_until(lambda: self.text("#model") != "Connecting…")

    def resize(self, screen):
        self.width, height = SCREENS[screen]
        size = {"width": self.width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def is_in_view(self, selector):
        return self.driver.execute_script(_IS_IN_VIEW, selector)

    def tabs(self):
        return self.texts("[role=tab]:not([hidden])")

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def one(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def field(self, name):
        return self.one(f"#{self.tab} [name={name}]")

    def open(self, tab):
        self.driver.execute_script("scrollTo(0, 0)")  # The driver misses a tab that is only just on the screen.
        self.one(f"#{tab}-tab").click()
        self.tab = tab

    def fill(self, **values):
        """By script, since the driver cannot type characters beyond the basic plane."""
        script = """for (const [name, value] of Object.entries(arguments[1]))
            document.forms[arguments[0]].elements[name].value = value"""
        self.driver.execute_script(script, self.tab, values)

    def value(self, name):
        return self.field(name).get_property("value")

    def double_click(self, name):
        """Both clicks land on one point of the screen, whatever the first does to the page."""
        script = """arguments[0].scrollIntoView({ block: "nearest" });
            const { x, y, width, height } = arguments[0].getBoundingClientRect();
            return { x: x + width / 2, y: y + height / 2, button: "left" }"""
        point = self.driver.execute_script(script, self.field(name))
        for count, kind in itertools.product((1, 2), ("mousePressed", "mouseReleased")):
            self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": kind, "clickCount": count, **point})

    def wait(self):
        """Until no tab is running. The page itself checks, which costs less than a call from here."""
        self.driver.execute_async_script(
            """const check = () => (document.querySelector(".busy") ? setTimeout(check, 10) : arguments[0]());
            check()"""
        )

    def start(self, **values):
        self.fill(**values)
        self.field("run").click()

    def run(self, **values):
        self.start(**values)
        self.wait()

    def error(self):
        return self.text(f"#{self.tab} .error")

    def figures(self):
        script = """return Object.fromEntries([...document.querySelectorAll(arguments[0])].map(
            (figure) => [...figure.children].map((node) => node.textContent)))"""
        return self.driver.execute_script(script, f"#{self.tab} .meter div")

    def console(self):
        """Script errors, breaches of the content policy and failed loads, since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]
