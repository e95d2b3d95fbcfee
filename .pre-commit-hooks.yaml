- id: fumehood-policy-check
  name: fumehood policy check
  description: Validates policy files, and fails on a warning.
  entry: fumehood policy check --strict
  language: python
  files: (^|/)policy\.yaml$

- id: fumehood-policy-test
  name: fumehood policy test
  description: Checks the verdicts that policy.test.yaml expects. Name other files in `args`.
  entry: fumehood policy test
  language: python
  files: \.yaml$
  pass_filenames: false
