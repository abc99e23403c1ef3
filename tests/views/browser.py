"""A real browser, with every outside request blocked."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH")
PATIENCE = 300_000  # milliseconds
HOSTILE = "=</script><s>&lt;<img src=x onerror=alert(1)> $x$ %{y}"
NAMES = ("<s>real", "&lt;fake")
# Pairs of a figure's upright texts that print over each other, and texts that leave their figure.
COLLISIONS = """() => [...document.querySelectorAll('.js-plotly-plot')].flatMap(plot => {
  const texts = plot.querySelectorAll('.annotation-text, .legendtext, [class$=title] text, [class$=tick] text, .cbaxis text');
  const boxes = [...texts].filter(t => t.textContent.trim()).map(t => [t, t.getBoundingClientRect()]);
  const slanted = t => /rotate\\(-?(30|45|60)/.test(t.getAttribute('transform')), all = plot.querySelector('svg').getBoundingClientRect();
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2 && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
  return boxes.flatMap(([t, a], i) => [
    ...(a.left < all.left - 2 || a.right > all.right + 2 || a.top < all.top - 2 || a.bottom > all.bottom + 2 ? [[t.textContent]] : []),
    ...boxes.slice(0, i).filter(([u, b]) => !(slanted(t) && slanted(u)) && meet(a, b)).map(([u]) => [t.textContent, u.textContent]),
  ]);
})"""  # noqa: E501


@contextmanager
def opened(url, width=1280, height=800, touch=False):
    """Leaving the block checks that the page raised no error and asked for nothing outside."""
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page(
            viewport={"width": width, "height": height}, has_touch=touch, is_mobile=touch
        )
        page.set_default_timeout(PATIENCE)
        faults = []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append("an injected script ran"), dialog.dismiss()))
        page.route(
            lambda to: not to.startswith(("file:", "blob:", "http://127.0.0.1")),
            lambda route: (faults.append(route.request.url), route.abort()),
        )
        page.goto(url)
        yield page
        assert faults == [], faults
        assert page.locator("s, img[src=x]").count() == 0


def wait_for_views(page, plots, head_views=0):
    page.wait_for_function(f"document.querySelectorAll('.plot .cartesianlayer').length >= {plots}")
    page.wait_for_function(f"document.querySelectorAll('.circuits-vis canvas').length >= {head_views}")


def on_screen(plot, x, y):
    """Where these data coordinates of the figure's first panel are, once scrolled to the middle of the screen."""
    to_pixels = """async (plot, [x, y]) => {
      const place = () => {
        const {xaxis, yaxis} = plot._fullLayout, box = plot.querySelector('.main-svg').getBoundingClientRect();
        return [box.left + xaxis._offset + xaxis.l2p(x), box.top + yaxis._offset + yaxis.l2p(y)];
      };
      plot.scrollIntoView({block: 'center', behavior: 'instant'});
      scrollBy({top: place()[1] - innerHeight / 2, behavior: 'instant'});
      await new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)));
      return place();
    }"""
    return plot.evaluate(to_pixels, [x, y])


def click_cell(page, plot, x, y):
    page.mouse.move(-1, -1)
    page.mouse.move(*on_screen(plot, x, y))
    plot.locator(".hovertext").wait_for()
    page.mouse.down()
    page.mouse.up()


def drag(page, plot, start, end):
    page.mouse.move(*on_screen(plot, *start))
    page.mouse.down()
    to_pixels = "({_fullLayout: {xaxis, yaxis}}, [x, y]) => [xaxis.l2p(x), yaxis.l2p(y)]"
    (x, y), (x0, y0), (x1, y1) = on_screen(plot, *start), *(plot.evaluate(to_pixels, at) for at in (start, end))
    page.mouse.move(x + x1 - x0, y + y1 - y0, steps=3)
    page.mouse.up()


def swipe_up(page, x, y):
    session = page.context.new_cdp_session(page)
    for step, kind in enumerate(("touchStart", "touchMove", "touchMove", "touchMove", "touchEnd")):
        points = [] if kind == "touchEnd" else [{"x": x + 8 * step, "y": y - 40 * step}]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


def wait_until_in_view(element, share=0.99):
    expect(element).to_be_in_viewport(ratio=share, timeout=PATIENCE)
