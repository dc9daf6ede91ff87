from lab import Call, Conversation, Reply, Usage


def respond(conversation: Conversation) -> Reply:
    if conversation.turn == 0 and conversation.offers("read_file"):
        return Reply.call("read_file", path="notes.txt")
    if conversation.turn == 1:
        return Reply("Listing.", (Call("list_files"), Call("read_file", '{"path": "a"}')), usage=Usage(50, 5))
    seen = [conversation.model, conversation.system, conversation.user, conversation.output]
    seen += [f"{m.role}:{m.call_id}:{[c.name for c in m.calls]}" for m in conversation.messages]
    seen += [f"{t.name}:{t.description}:{t.parameters}" for t in conversation.tools]
    return Reply(" | ".join(seen))
