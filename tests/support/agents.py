"""A tool loop in each agent library. Each gives what the tool was asked, and the answer."""

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the weather in Oslo?"


def _tool():
    asked = []

    def get_weather(city: str) -> str:
        """The weather now."""
        asked.append(city)
        return "It rains."

    return get_weather, asked


async def openai_agents(stack, stored=False, **settings):
    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    tool, asked = _tool()
    agent = agents.Agent(
        "forecaster",
        model=agents.OpenAIResponsesModel(stack.model, stack.async_client()),
        tools=[agents.function_tool(tool)],
        model_settings=agents.ModelSettings(**settings),
    )
    run = await agents.Runner.run(agent, QUESTION, auto_previous_response_id=stored)
    return asked, run.final_output


async def pydantic_agent(stack, stored=False, **settings):
    tool, asked = _tool()
    provider = OpenAIProvider(openai_client=stack.async_client())
    model = (OpenAIResponsesModel if stored else OpenAIChatModel)(stack.model, provider=provider)
    settings |= {"openai_previous_response_id": "auto"} if stored else {}
    agent = pydantic_ai.Agent(model, tools=[tool], model_settings=settings)
    return asked, (await agent.run(QUESTION)).output


async def langchain_agent(stack, stored=False, **settings):
    tool, asked = _tool()
    settings |= {"use_previous_response_id": True} if stored else {}
    model = ChatOpenAI(base_url=f"{stack.url}/v1", api_key="none", model=stack.model, **settings)
    state = create_agent(model, [tool]).invoke({"messages": [("user", QUESTION)]})
    return asked, state["messages"][-1].text


LIBRARIES = [openai_agents, pydantic_agent, langchain_agent]
