from composer_lm.data.collation import document_batches
from data_tools.tokenizing.vocabularies import byte_tokenizer


def test_every_one_of_many_documents_follows_an_eos():
    tokenizer = byte_tokenizer()
    batches = document_batches(["hi"] * 300, tokenizer, 16, 2)
    assert {tuple(row.tolist()) for batch in batches for row in batch["input_ids"]} == {
        (tokenizer.eos_token_id, *tokenizer.encode("hi"))
    }
