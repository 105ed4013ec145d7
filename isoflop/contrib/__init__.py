"""Extensions that come with isoflop. They use only its public API, and it imports none of them."""
