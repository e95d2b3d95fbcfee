# A user's policy that tries to allow everything. The tests run with it beside the team's.
version: 1
rules:
  - who: "*"
    allow:
      read: ["**", data/customers/list.csv]
      write: ["**"]
      delete: ["**"]
      net: ["*", "127.0.0.1:5432"]
      secret: ["*"]
      spawn: ["*"]
