"""Drives the page in the Chromium on PATH. Nothing is downloaded, and no name but loopback resolves."""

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
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1200,900",
]


def start_chromium():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not on PATH (Debian: apt-get install chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    # Given a driver's path, selenium does not run its manager, which downloads drivers and reports usage.
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    """Selectors apply to the whole document; field names, to the open tab."""

    def __init__(self, driver, url):
        self.driver, self.tab = driver, "complete"
        driver.get("about:blank")
        driver.get_log("browser")
        driver.get(url)
        wait_until(lambda: self.text("#model") != "Connecting…")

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
        self.one(f"#{tab}-tab").click()
        self.tab = tab

    def fill(self, **values):
        """By script, since the driver cannot type characters beyond the basic plane."""
        for name, value in values.items():
            self.driver.execute_script("arguments[0].value = arguments[1]", self.field(name), value)

    def wait(self, seconds=30):
        wait_until(lambda: not self.all(".busy"), seconds)

    def run(self, **values):
        self.fill(**values)
        self.field("run").click()
        self.wait()

    def error(self):
        return self.one(f"#{self.tab} .error").text

    def figures(self):
        script = """return Object.fromEntries([...document.querySelectorAll(arguments[0])].map(
            (figure) => [...figure.children].map((node) => node.textContent)))"""
        return self.driver.execute_script(script, f"#{self.tab} .meter div")

    def console(self):
        """Script errors, breaches of the content policy and failed loads, since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]
