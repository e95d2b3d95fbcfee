# In a git repository: fumehood workflow run release.yaml --input version=1.4.0
name: release
description: Checks every page, asks, and writes the release notes.
inputs:
  version: {description: What the release is called}
  folder: docs
outputs:
  pages: ${{ len(steps.count.output) }}
on_failure: undo

steps:
  - id: find
    run: find "$INPUT_FOLDER" -name '*.md' | sort
    with: {folder: "${{ inputs.folder }}"}

  - id: count
    needs: [find]
    each: lines(steps.find.output)
    run: test -s "$INPUT_ITEM" && wc -w "$INPUT_ITEM"
    timeout: 1m

  - id: log
    run: git log --format='- %s' -n 10

  - id: ok
    needs: [count, log]
    approve: |
      Write the notes for ${{ inputs.version }}?
      ${{ steps.log.output }}
    timeout: 2d

  - id: notes
    needs: [ok]
    run: cat > NOTES.md
    stdin: |
      # ${{ inputs.version }}

      ${{ steps.log.output }}
