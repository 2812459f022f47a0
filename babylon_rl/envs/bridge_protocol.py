"""The game's bridge protocol, as both of its servers speak it, to and from our own types."""

from functools import partial
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from babylon_rl.game.actions import Side, Trade
from babylon_rl.game.board import Board, Holding, Quote
from babylon_rl.game.markets import perp_move, side_price
from babylon_rl.sim.live.scene import Scene

_HELD = {"yes": Side.BUY_YES, "no": Side.BUY_NO, "long": Side.OPEN_LONG, "short": Side.OPEN_SHORT}


class BridgeMessage(BaseModel):
    """A message of the protocol, whose fields are camelCase on the wire."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        serialize_by_alias=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class PerpMarket(BridgeMessage):
    """A perpetual and its price."""

    ticker: str
    current_price: float
    change_percent_24h: float = Field(0, alias="changePercent24h")
    volume_24h: float = Field(0, alias="volume24h")
    name: str | None = None


class PredictionMarket(BridgeMessage):
    """A prediction market and its two prices."""

    id: str
    title: str = Field(validation_alias=AliasChoices("title", "question"))
    yes_price: float
    """From 0 to 100."""
    no_price: float


class MarketState(BridgeMessage):
    """The markets that are open."""

    perp_markets: list[PerpMarket] = []
    prediction_markets: list[PredictionMarket] = []


class BridgePosition(BridgeMessage):
    """A position that an NPC holds."""

    id: str
    market_type: str = ""
    ticker: str | None = None
    market_id: str | None = None
    side: str
    size: float
    unrealized_pnl: float = Field(0, alias="unrealizedPnL")


class Story(BridgeMessage):
    """An item of news."""

    content: str
    source: str = ""
    timestamp: Any = None
    market_id: str | None = None


class BridgeScenario(BridgeMessage):
    """What one NPC sees. `name` and a story's `marketId` are our own additions."""

    npc_id: str
    archetype: str = "trader"
    balance: float
    market_state: MarketState
    positions: list[BridgePosition] = []
    recent_news: list[Story | str] = []
    social_context: Any = {"relationships": [], "groupChats": [], "recentMessages": []}

    @property
    def equity(self) -> float:
        """The balance, and what its positions are worth."""
        return self.balance + sum(held.size + held.unrealized_pnl for held in self.positions)

    @property
    def stories(self) -> list[Story]:
        """The news, whether the server sent it as objects or as plain text."""
        return [
            Story(content=story) if isinstance(story, str) else story for story in self.recent_news
        ]

    @property
    def headlines(self) -> list[str]:
        """The text of each story, on one line."""
        return [" ".join(story.content.split()) for story in self.stories]

    def board(self) -> Board:
        """Return its markets, holdings and balance, as a prompt would show them."""
        listed, holdings = Board(tuple(self._quotes())), []
        for held, market, side in self._held():
            quote, worth = listed.quote(market, side.is_prediction), held.size + held.unrealized_pnl
            if side.is_prediction:
                shares = worth / ((side_price(quote.price, side) if quote else 0) or 0.5)
                holdings.append(
                    Holding(market, side, shares, held.size / shares if shares else None)
                )
            else:
                move = held.unrealized_pnl / held.size if held.size else 0
                ratio = 1 + move if side is Side.OPEN_LONG else 1 - move
                entry = quote.price / ratio if quote and ratio > 0 else None
                holdings.append(Holding(market, side, held.size, entry))
        return Board(listed.quotes, tuple(holdings), self.balance)

    def _quotes(self) -> list[Quote]:
        state = self.market_state
        perps = [
            Quote(market.ticker, market.name or market.ticker, market.current_price, False)
            for market in state.perp_markets
        ]
        return perps + [
            Quote(market.id, market.title, market.yes_price / 100, True)
            for market in state.prediction_markets
        ]

    def _held(self) -> list[tuple[BridgePosition, str, Side]]:
        return [
            (held, held.ticker or held.market_id or held.id, _HELD[word])
            for held in self.positions
            if (word := held.side.lower().rpartition("_")[2]) in _HELD
        ]

    def action_for(self, trade: Trade | None) -> dict[str, Any]:
        """Return the protocol's action for a trade, or for waiting."""
        if trade is None:
            return {"type": "wait"}
        action: dict[str, Any] = {"type": trade.side.value, "amount": trade.stake}
        if trade.side.is_prediction:
            action["marketId"] = trade.market
        else:
            action |= {"ticker": trade.market, "leverage": trade.leverage}
        if not trade.side.opens:
            held = (
                position.id
                for position in self.positions
                if trade.market in (position.ticker, position.market_id)
            )
            action["positionId"] = next(held, None)
        return {name: value for name, value in action.items() if value is not None}


def describe(npc: str, archetype: str, scene: Scene) -> BridgeScenario:
    """Put what a simulated NPC sees in the protocol's terms."""
    state, positions = MarketState(), list[BridgePosition]()
    for quote in scene.board.quotes:
        name, price = quote.market, quote.price
        if quote.is_prediction:
            state.prediction_markets.append(
                PredictionMarket(
                    id=name, title=quote.title, yes_price=100 * price, no_price=100 - 100 * price
                )
            )
        else:
            state.perp_markets.append(
                PerpMarket(ticker=name, current_price=price, name=quote.title)
            )
        positions += (
            _position(held, price) for held in scene.board.held(name, quote.is_prediction)
        )
    story = Story(content=scene.headlines[0], source="simulator", market_id=scene.subject.market)
    return BridgeScenario(
        npc_id=npc,
        archetype=archetype,
        balance=scene.account.balance,
        market_state=state,
        positions=positions,
        recent_news=[story],
    )


def _position(held: Holding, price: float) -> BridgePosition:
    word, entry = held.side.rpartition("_")[2], held.entry_price or price
    position = partial(BridgePosition, id=f"{held.market}@{word}", side=word)
    if held.side.is_prediction:
        cost = held.size * entry
        gain = held.size * side_price(price, held.side) - cost
        return position(
            market_type="prediction", market_id=held.market, size=cost, unrealized_pnl=gain
        )
    gain = perp_move(held.side, held.size, entry, price)
    return position(market_type="perp", ticker=held.market, size=held.size, unrealized_pnl=gain)
