prices: {input: 3, cached: 0.3, output: 15}
turns: [{say: Hello.}]
