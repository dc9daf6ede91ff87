prices: gpt-4o
cache: true
turns: [{say: Hello.}]
