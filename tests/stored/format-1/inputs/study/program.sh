[ "$1" = "$LAB_TASK" ] && [ "$LAB_COMPONENTS" = evaluator ] && [ "$LLM_MODEL" = small ]
