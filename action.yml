name: pass-agent
description: Run one step with only the access that you grant, and keep the signed proof as an artifact
inputs:
  run:
    description: The step's commands, for bash
    required: true
  profile:
    description: Built-in profiles, separated by commas
    default: ""
  mandate:
    description: A mandate's file
    default: ""
  flags:
    description: More flags for `pass-agent run`, such as `--write . --net api.example.com:443`
    default: ""
  fail-on-deny:
    description: Whether a denial fails a step that would have passed
    default: "true"
  working-directory:
    description: Where the step starts
    default: .
  program:
    description: The pass-agent binary, by its path or its name on PATH
    default: pass-agent
  artifact:
    description: The artifact's name, which no other in the workflow's run may have
    default: pass-agent-proof
outputs:
  session:
    description: The session's name
    value: ${{ steps.confined.outputs.session }}
  proof:
    description: The directory that holds proof.jsonl and node.pub.pem
    value: ${{ steps.confined.outputs.proof }}
runs:
  using: composite
  steps:
    - id: confined
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PASS_ACTION_RUN: ${{ inputs.run }}
        PASS_ACTION_PROFILE: ${{ inputs.profile }}
        PASS_ACTION_MANDATE: ${{ inputs.mandate }}
        PASS_ACTION_FLAGS: ${{ inputs.flags }}
        PASS_ACTION_FAIL_ON_DENY: ${{ inputs.fail-on-deny }}
        PASS_ACTION_PROGRAM: ${{ inputs.program }}
      run: '"$GITHUB_ACTION_PATH/packaging/action/step.sh" run'
    - if: always() && steps.confined.outputs.proof
      shell: bash
      env:
        PASS_ACTION_SESSION: ${{ steps.confined.outputs.session }}
        PASS_ACTION_PROOF: ${{ steps.confined.outputs.proof }}
        PASS_ACTION_COPY: ${{ steps.confined.outputs.copy }}
      run: '"$PASS_ACTION_COPY/step.sh" export'
    - if: always() && steps.confined.outputs.proof
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.confined.outputs.proof }}
        if-no-files-found: error
