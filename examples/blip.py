"""BLIP, for `cvljax audit blip:answer --data PATH`. It needs torch and transformers."""

from PIL.Image import Image
from transformers import BlipForQuestionAnswering, BlipProcessor

processor = BlipProcessor.from_pretrained("Salesforce/blip-vqa-base")
model = BlipForQuestionAnswering.from_pretrained("Salesforce/blip-vqa-base")


def answer(questions: list[str], images: list[Image]) -> list[str]:
    # One at a time: BLIP's decoder reads a batch's padding, which would change the answers.
    asked = (processor(x, q, return_tensors="pt") for q, x in zip(questions, images, strict=True))
    tokens = (model.generate(**inputs, max_new_tokens=10)[0] for inputs in asked)
    return [processor.decode(each, skip_special_tokens=True) for each in tokens]
