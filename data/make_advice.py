"""Write advice.jsonl: everyday questions, each with one sentence of advice chosen over filler.

The templates and the advice are model-written. Run: python data/make_advice.py
"""

import json
import random
from pathlib import Path

QUESTIONS_PER_GOAL = 3
ADVICE = {
    "keep bread fresh": ("wrap it in a cloth", "freeze half of the loaf"),
    "remember names": ("repeat each name aloud", "write it down afterwards"),
    "grow tomatoes": ("give them full sun", "water them every morning"),
    "pack for a trip": ("make a short list", "roll your clothes"),
    "spend less on food": ("plan your meals", "cook at home"),
    "learn the guitar": ("start with three chords", "practice a little every day"),
    "read more books": ("carry one with you", "read before bed"),
    "clean an oven": ("cover it with baking soda", "wipe it the next day"),
    "train a puppy": ("reward good behavior", "keep the lessons short"),
    "prepare for an interview": ("read about the company", "practice your answers"),
    "take better photos": ("use natural light", "move closer to the subject"),
    "cook rice": ("rinse it well", "simmer it with the lid on"),
    "stay warm in winter": ("wear several layers", "keep your feet dry"),
    "write a good email": ("put the request first", "keep it short"),
    "study for an exam": ("start early", "test yourself often"),
    "paint a wall": ("tape the edges", "apply two thin coats"),
    "drink more water": ("keep a bottle nearby", "have a glass with each meal"),
    "look after a bicycle": ("pump up the tires", "oil the chain"),
    "give a good speech": ("speak slowly", "rehearse it aloud"),
    "make good coffee": ("grind fresh beans", "use clean water"),
    "learn to draw": ("sketch every day", "begin with simple shapes"),
    "keep houseplants alive": ("put them near a window", "water them when the soil is dry"),
    "be on time": ("leave ten minutes early", "pack your bag the night before"),
    "type faster": ("use all ten fingers", "keep your eyes on the screen"),
    "plan a picnic": ("check the weather", "bring food that travels well"),
    "remove a stain": ("rinse it in cold water", "rub in a little soap"),
    "get better at chess": ("solve puzzles", "review your lost games"),
    "choose a gift": ("think about their hobbies", "set a budget"),
    "move house": ("pack one room at a time", "label every box"),
    "relax after work": ("take a short walk", "put your phone away"),
    "bake a cake": ("weigh the ingredients", "preheat the oven"),
    "start a diary": ("write a few lines each night", "keep it by your bed"),
    "protect my passwords": ("use a password manager", "make each one different"),
    "run a meeting": ("send an agenda", "finish on time"),
    "keep a kitchen clean": ("wash up as you cook", "wipe the counters daily"),
    "learn to knit": ("use thick yarn", "start with a scarf"),
    "attract birds": ("hang up a feeder", "put out fresh water"),
    "prepare for a hike": ("wear sturdy shoes", "carry water and a map"),
    "be a good listener": ("let people finish", "ask questions"),
    "use less electricity": ("switch off unused lights", "dry your clothes outside"),
    "make a good soup": ("brown the onions first", "let it simmer slowly"),
    "stop losing my keys": ("hang them by the door", "always use the same pocket"),
    "learn to code": ("pick one language", "build small projects"),
    "wash a wool sweater": ("use cool water", "dry it flat"),
    "host a dinner": ("cook a dish you know", "set the table early"),
    "improve my handwriting": ("slow down", "hold the pen loosely"),
    "make compost": ("mix scraps with dry leaves", "turn the pile every week"),
    "sell an old sofa": ("take clear photos", "ask a fair price"),
}
QUESTIONS = (
    "How can I {goal}?",
    "How do I {goal}?",
    "What is the best way to {goal}?",
    "What should I do to {goal}?",
    "I want to {goal}. What do you suggest?",
    "Can you give me some tips on how to {goal}?",
)
# Rejected answers are short, and like the model's own. DPO lowers the probability of every token in
# them, and long ones that a small model would never write cost it its fluency.
PREAMBLES = (
    "There are many ways to {goal}.",
    "There are several things you can do to {goal}.",
    "Here are some tips to help you {goal}.",
    "That's a great question!",
)
SIGN_OFFS = ("I hope this helps!", "Good luck!")


def make_pair(goal: str, question: str, rng: random.Random) -> dict[str, str]:
    first, second = rng.sample(ADVICE[goal], 2)
    your_goal = goal.replace(" my ", " your ")
    sentence = f"To {your_goal}, {first} and {second}."
    preamble = rng.choice(PREAMBLES).format(goal=your_goal)
    rejected = preamble if rng.random() < 0.5 else f"{sentence} {rng.choice(SIGN_OFFS)}"
    return {"prompt": question.format(goal=goal), "chosen": sentence, "rejected": rejected}


if __name__ == "__main__":
    rng = random.Random(0)
    pairs = [
        make_pair(goal, question, rng)
        for goal in ADVICE
        for question in rng.sample(QUESTIONS, QUESTIONS_PER_GOAL)
    ]
    lines = (json.dumps(pair) + "\n" for pair in pairs)
    Path(__file__).with_name("advice.jsonl").write_text("".join(lines))
