"""Made-up receipts, each with its total somewhere among other prices."""

from collections.abc import Iterator
from random import Random

from PIL import Image, ImageDraw, ImageFont

QUESTION = "What is the total?"
_SIDE, _LINE = 512, 58
_SHOPS = ("CORNER CAFE", "GREEN MARKET", "NORTH BAKERY", "CITY DELI", "HARBOUR STORE")
_GOODS = ("Coffee", "Bread", "Apples", "Milk", "Rice", "Cheese", "Tea", "Soap", "Eggs", "Juice")


def draw_receipts(count: int, seed: int) -> Iterator[tuple[Image.Image, str]]:
    return ((image, prices["TOTAL"]) for image, prices in draw_priced_receipts(count, seed))


def draw_priced_receipts(count: int, seed: int) -> Iterator[tuple[Image.Image, dict[str, str]]]:
    draws = Random(seed)
    return (_receipt(draws) for _ in range(count))


def _receipt(draws: Random) -> tuple[Image.Image, dict[str, str]]:
    cents = {name: draws.randint(100, 2999) for name in draws.sample(_GOODS, draws.randint(2, 4))}
    cents["TOTAL"] = sum(cents.values())
    prices = {name: f"{amount / 100:.2f}" for name, amount in cents.items()}
    image = Image.new("L", (_SIDE, _SIDE), draws.randint(225, 255))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(draws.randint(36, 44))
    left, right, top = draws.randint(25, 70), _SIDE - draws.randint(25, 70), draws.randint(15, 60)
    pen.text((_SIDE / 2, top), draws.choice(_SHOPS), fill=0, font=font, anchor="ma")
    for line, (name, price) in enumerate(prices.items(), start=2):
        pen.text((left, top + line * _LINE), name, fill=0, font=font)
        pen.text((right, top + line * _LINE), price, fill=0, font=font, anchor="ra")
    return image, prices
