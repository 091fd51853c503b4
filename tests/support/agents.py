"""A tool loop in each agent library. Each gives what the tool was asked, and the answer."""

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the weather in Oslo?"


def _tool():
    asked = []

    def get_weather(city: str) -> str:
        """The weather now."""
        asked.append(city)
        return "It rains."

    return get_weather, asked


async def openai_agents(stack, **settings):
    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    tool, asked = _tool()
    agent = agents.Agent(
        "forecaster",
        model=agents.OpenAIResponsesModel(stack.model, stack.async_client()),
        tools=[agents.function_tool(tool)],
        model_settings=agents.ModelSettings(**settings),
    )
    return asked, (await agents.Runner.run(agent, QUESTION)).final_output


async def pydantic_agent(stack, **settings):
    tool, asked = _tool()
    provider = OpenAIProvider(openai_client=stack.async_client())
    model = OpenAIChatModel(stack.model, provider=provider)
    agent = pydantic_ai.Agent(model, tools=[tool], model_settings=settings)
    return asked, (await agent.run(QUESTION)).output


async def langchain_agent(stack, **settings):
    tool, asked = _tool()
    model = ChatOpenAI(base_url=f"{stack.url}/v1", api_key="none", model=stack.model, **settings)
    state = create_agent(model, [tool]).invoke({"messages": [("user", QUESTION)]})
    return asked, state["messages"][-1].content


LIBRARIES = [openai_agents, pydantic_agent, langchain_agent]
