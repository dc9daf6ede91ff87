task: Count the kettles, order one, and paint it.
turns:
  - call: {stock: {item: kettle}}
  - call: {order: {item: kettle}}
  - call: paint
  - say: It is painted.
