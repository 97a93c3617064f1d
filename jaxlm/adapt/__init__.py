"""What continued pretraining of a base needs: vocabulary expansion, control tokens, replay and defaults."""
